"""The largest safe batch that is worked out from one trace is one at which the script itself fits."""

import pytest

KEYS = {"gpu": {"name": "t4", "memory": "1GiB"}}
EVALUATES_IN_LARGER_BATCHES = """
    size = int(sys.argv[2])
    for (x,) in DataLoader(TensorDataset(torch.zeros(1, 100, 64).expand(4000, -1, -1)), size):
        train(x)
    with torch.no_grad():
        for (x,) in DataLoader(TensorDataset(torch.zeros(1, 400, 64).expand(4000, -1, -1)), 4 * size):
            model(x.cuda())
"""
JOINS_ITS_SAMPLES = """
    class Pooling(nn.Sequential):
        def forward(self, nodes, labels):
            return super().forward(nodes).mean() * labels

    model = Pooling(*model)
    graphs = [torch.zeros(1, 64).expand(90 + index * 7 % 23, -1) for index in range(4000)]
    join = lambda rows: (torch.cat(rows), torch.ones(len(rows)))
    for nodes, labels in DataLoader(graphs, int(sys.argv[2]), collate_fn=join):
        model(nodes.cuda(), labels.cuda()).sum().backward()
"""


@pytest.mark.parametrize("code", [EVALUATES_IN_LARGER_BATCHES, JOINS_ITS_SAMPLES], ids=["evaluation", "graphs"])
def test_the_script_fits_at_its_safe_batch_and_not_far_above(check_script, code):
    def check(size, **more):
        return check_script("\n    import sys" + code, command=f"python train.py --batch-size {size}", **KEYS, **more)

    safe = check(8, search=True).max_safe_batch_size
    assert (check(safe).verdict, check(safe * 5 // 4).verdict) == ("fits", "oom")
