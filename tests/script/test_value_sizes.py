"""Sizes that follow values: the entries of masks and of sparse matrices. And every distribution can be sampled."""

import re

import pytest
from checking import MIB, assumes

SAMPLER = """
class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.head = nn.Linear(64, 1), nn.Linear(64, 65536)

    def forward(self, x):
        masks = []
        for part in self.score(x)[:, 0].chunk(2):
            mask = torch.zeros_like(part, dtype=torch.bool)
            {choose}
            masks.append(mask)
        return self.head(x[torch.cat(masks)])


model = Sampler().cuda()
for _ in range(3):
    model(torch.randn(8192, 64, device="cuda")).sum().backward()
"""
GRAPH = """
nodes, entries = 100_000, 400_000
indices, values = torch.arange(entries).remainder(nodes).sort().values.repeat(2, 1), torch.ones(entries)
links = {make}
for _ in range(3):
    hidden = model(torch.zeros(nodes, 64, device="cuda"))[:, :8]
    (torch.sparse.mm(links, hidden) + links @ hidden).sum().backward()
"""


@pytest.mark.parametrize(
    ("choose", "rows"),
    [
        ("mask[part.topk(100).indices] = True", 200),
        ("found = (part > 0).nonzero()[:, 0]; mask[found[torch.randperm(len(found))[:300]]] = True", 600),
        ("mask.scatter_(0, part.argsort()[:50], True); mask &= part > 0", 8192),
        ("mask.scatter_(0, part.argsort()[:50], True); mask = mask & (part > 0)", 100),
        ("mask[part.topk(100).indices] = True; mask.logical_not_()", 8192),
        ("mask[part.topk(100).indices] = True; mask = mask == 0", 8192),
    ],
)
def test_a_mask_selects_at_most_what_the_code_has_set(check_script, choose, rows):
    result = check_script(SAMPLER.format(choose=choose))
    logits = rows * 65536 * 4
    assert logits < result.peak_allocated_bytes < 2.1 * logits + 100 * MIB


@pytest.mark.parametrize(
    "make",
    [
        "torch.sparse_coo_tensor(indices, values, (nodes, nodes)).cuda()",
        "torch.sparse_coo_tensor(indices.cuda(), values.cuda(), (nodes, nodes)).coalesce()",
        "torch.sparse_coo_tensor(indices, values, (nodes, nodes)).to_sparse_csr().to('cuda')",
    ],
)
def test_a_sparse_matrix_takes_the_memory_of_its_entries(check_script, make):
    sparse, without = check_script(GRAPH.format(make=make)), check_script("train(torch.zeros(100_000, 64))")
    assert sparse.verdict == "fits" and assumes(sparse, "sparse product")
    assert sparse.peak_allocated_bytes < without.peak_allocated_bytes


@pytest.mark.parametrize(("optimizer", "states"), [("SGD", 0), ("SparseAdam", 2), ("Adagrad", 1)])
def test_a_sparse_embedding_has_a_gradient_for_its_rows_alone(check_script, optimizer, states):
    code = f"""
    table = nn.Embedding(2**20, 256, sparse=True).cuda()
    optimizer = torch.optim.{optimizer}(list(table.parameters()), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        for _ in range(2):
            table(torch.zeros(4096, dtype=torch.long, device="cuda")).square().sum().backward()
        optimizer.step()
    """
    result = check_script(code)
    assert result.verdict == "fits", result.reason
    assert 8 * MIB < result.peak_allocated_bytes - (1 + states) * 1024 * MIB < 100 * MIB


@pytest.mark.parametrize(
    ("options", "weights", "peak"),
    [
        ("mode='sum'", "None", 1_078_535_168),
        ("mode='mean'", "None", 1_078_555_648),
        ("mode='sum'", "torch.ones_like(ids).float()", 1_078_551_552),
    ],
)
def test_a_sparse_bag_of_embeddings_has_a_gradient_for_its_rows_alone(check_script, options, weights, peak):
    """The peaks are the mock GPU's."""
    code = f"""
    table = nn.EmbeddingBag(2**20, 256, sparse=True, {options}).cuda()
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        ids = torch.zeros(512, 8, dtype=torch.long, device="cuda")
        table(ids, per_sample_weights={weights}).square().sum().backward()
    """
    assert check_script(code, start="import torch\nfrom torch import nn\n").peak_allocated_bytes == peak


def test_the_samplers_of_torch_distributions_can_be_traced(check_script):
    code = """
    from torch import distributions as D

    for _ in range(2):
        x = model(torch.zeros(64, 64, device="cuda")).exp()
        for made in (D.Beta(x, x), D.Binomial(5, logits=x), D.Dirichlet(x), D.Gamma(x, x), D.StudentT(x), D.Poisson(x)):
            drawn = made.rsample() if made.has_rsample else made.sample()
            made.log_prob(drawn).sum().backward(retain_graph=True)
    """
    assert check_script(code).verdict == "fits"


@pytest.mark.parametrize(("change", "rounds"), [("pass", 5), ("kept += scores[chosen].long()", 40)])
def test_a_selection_has_no_more_distinct_values_than_its_source(check_script, change, rounds):
    code = f"""
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(64, 5)

        def forward(self, x):
            scores, classes = self.score(x).flatten(), torch.arange(5, device="cuda").repeat(len(x))
            chosen = scores > 0
            kept = classes[chosen]
            {change}
            return sum((scores[0] * scores.new_ones(2**22)).sin().sum() for _ in kept.unique())

    model = Detector().cuda()
    for _ in range(3):
        model(torch.randn(8, 64, device="cuda")).backward()
    """
    assert rounds * 32 * MIB < check_script(code).peak_allocated_bytes < (rounds + 3) * 32 * MIB


def test_a_tensor_of_numbers_that_a_model_has_read_is_unknown_too(check_script):
    code = """
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.language, self.embed = nn.Linear(64, 5), nn.Embedding(8, 64)

        def forward(self, x):
            prompts = [[7, language] for language in self.language(x).argmax(0).tolist()]
            return self.embed(torch.tensor(prompts, device="cuda"))

    model = Tagger().cuda()
    for _ in range(3):
        model(torch.randn(8, 64, device="cuda")).sum().backward()
    """
    assert check_script(code).verdict == "fits"


@pytest.mark.parametrize(
    ("window", "verdict"),
    [("data[at : at + 16]", "fits"), ("data[at + 1 : 16 + at + 1]", "fits"), ("data[: at + 16]", "unknown")],
)
def test_a_window_at_an_unknown_place_has_a_known_size(check_script, window, verdict):
    code = f"""
    data = torch.zeros(1000, 64)
    for _ in range(9):
        at = model(data[:8].cuda()).sum(1).argmax().item()
        train({window})
    """
    assert check_script(code).verdict == verdict


@pytest.mark.parametrize(
    "make",
    [
        "marks = torch.eye(32).to_sparse().cuda().to_dense()",
        "marks = nn.init.uniform_(torch.empty(32, 32, device='cuda'))",
        "marks = torch.zeros(32, 32, device='cuda'); dist.all_gather_into_tensor(marks, model[0].bias.detach()[:512])",
    ],
)
def test_what_has_been_filled_does_not_count_as_zeros(check_script, make):
    code = f"""
        import torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        train(torch.zeros(8, 64))
        {make}
        torch.empty(len((marks.view(-1) > 0).nonzero()), 2**20, dtype=torch.uint8, device="cuda")
    """
    assert check_script(code, command="torchrun --nproc_per_node 2 train.py").peak_allocated_bytes > 1024 * MIB


def test_a_bound_on_what_nms_keeps_leaves_its_workspace_whole(check_script):
    pytest.importorskip("torchvision")
    code = """
        from torchvision.ops import nms
        train(torch.zeros(8, 64))
        nms(torch.rand(32768, 4, device="cuda"), torch.rand(32768, device="cuda"), 0.5)
    """
    (line,) = re.findall(r'bounds: \{"(.*?)"', " ".join(check_script(code).assumptions))
    result = check_script(code, bounds={line: 100})
    assert assumes(result, "is taken at its bound") and result.peak_allocated_bytes > 32768 * 512 * 8
