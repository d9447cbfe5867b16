"""Things that libraries do in their loops, each of which runs on a card."""

import pytest


def test_a_module_that_overloads_equality_can_be_shared(check_script):
    result = check_script("""
        class Formula(nn.Module):
            __hash__ = nn.Module.__hash__
            def __init__(self, *parts):
                super().__init__()
                self.parts = nn.ModuleList(parts)
            def __eq__(self, other):
                return Formula(self, other)
        shared = Formula()
        model[0].first = model[2].second = shared
        for (x,) in loader:
            train(x)
    """)
    assert result.verdict == "fits", result.reason


def test_a_checkpoint_can_be_saved_over_the_file_that_it_came_from(check_script):
    result = check_script("""
        for (x,) in loader:
            train(x)
        torch.save({"scores": torch.ones(100_000), "model": model.state_dict()}, "last.pt")
        loaded = torch.load("last.pt", map_location="cpu")
        del loaded["model"]
        torch.save(loaded, "last.pt")
        assert torch.load("last.pt")["scores"].sum() == 100_000
    """)
    assert result.verdict == "fits", result.reason


def test_a_library_can_log_a_loss_from_its_pool(check_script, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "logger.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor()\n"
        "def log(logs): return pool.submit(lambda logs: float(logs['loss'].detach().cpu().numpy()), logs)\n"
    )
    result = check_script("""
        import sys
        sys.path.append("site-packages")
        import logger
        for (x,) in loader:
            logger.log({"loss": train(x)}).result()
    """)
    assert result.verdict == "fits", result.reason


def test_weights_that_are_fetched_by_name_are_not_needed(check_script):
    pytest.importorskip("huggingface_hub")
    result = check_script("""
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        model.load_state_dict(load_file(hf_hub_download("nobody/nothing", "model.safetensors")))
        for (x,) in loader:
            train(x)
    """)
    assert result.verdict == "fits", result.reason


def test_an_error_comes_with_what_was_seen_and_a_step_that_needs_no_gpu(check_script):
    result = check_script("""
        for step, (x,) in enumerate(loader):
            train(x)
            {0: 0, 1: 1}[step]
    """)
    assert result.verdict == "unknown" and "on the CPU" in result.advice
    assert "Sequential with 1,116,160 parameters, SGD, 3 updates" in result.advice


def test_an_error_that_comes_from_a_connection_names_the_flag(check_script):
    result = check_script("raise RuntimeError('no weights') from ConnectionRefusedError()")
    assert result.verdict == "unknown" and "--allow-network" in result.advice


def test_a_loss_that_a_module_checks_is_finite(check_script):
    result = check_script("""
        class Careful(nn.Sequential):
            def forward(self, x):
                loss = super().forward(x).sum()
                return torch.tensor(1e9, device=x.device) if not torch.isfinite(loss) else loss
        careful = Careful(model)
        for (x,) in loader:
            careful(x.cuda()).backward()
    """)
    assert result.verdict == "fits", result.reason


def test_weights_that_were_frozen_for_a_first_evaluation_count_as_trained(check_script):
    result = check_script("""
        net = nn.Linear(64, 10).cuda().requires_grad_(False)
        net(torch.zeros(2, 64).cuda())
        net.weight.requires_grad_(True)
        optimizer = torch.optim.SGD([net.weight], 0.1)
        for _ in range(3):
            net(torch.zeros(2, 64).cuda()).sum().backward()
            optimizer.step()
    """)
    assert result.run.trainable_parameters == 640


def test_a_loop_can_run_under_a_profiler(check_script):
    result = check_script("""
        import cProfile

        with cProfile.Profile() as profile:
            for (x,) in loader:
                train(x)
        profile.print_stats()
    """)
    assert (result.verdict, result.run.steps) == ("fits", 100)


@pytest.mark.parametrize(
    "export",
    [
        "torch.jit.script(model).save('model.pt')",
        "torch.jit.save(torch.jit.trace(model, x), 'model.pt')",
        "torch.onnx.export(model, (x,), 'model.pt')",
    ],
)
def test_a_model_can_be_exported_after_its_training(check_script, export):
    result = check_script(f"""
        for (x,) in loader:
            train(x := x.cuda())
        {export}
        open("model.pt").close()
        torch.save(model, "whole.pt")
        assert model.training
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_the_chances_that_a_softmax_gives_numpy_add_up_to_one(check_script):
    result = check_script("""
        import numpy as np

        model.append(nn.LogSoftmax(1))
        for (x,) in loader:
            train(x)
            with torch.no_grad():
                chances = torch.cat([model(x.cuda()).exp().cpu() for _ in range(2)]).numpy()
            np.random.choice(1024, p=chances[0])
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_a_function_is_pickled_for_another_python_as_it_is_written(check_script):
    pytest.importorskip("dill")
    result = check_script("""
        import subprocess, sys
        import dill

        def evens(count):
            return [each for each in range(count) if each % 2 == 0]

        other = "import dill, sys; sys.exit(dill.load(sys.stdin.buffer)(5) != [0, 2, 4])"
        subprocess.run([sys.executable, "-c", other], input=dill.dumps(evens), check=True)
        for (x,) in loader:
            train(x)
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_features_and_rankings_can_be_analysed(check_script):
    result = check_script("""
        import numpy as np

        for (x,) in loader:
            train(x)
        with torch.no_grad():
            features = torch.cat([model(x.cuda())[:, :40] for (x,) in loader])
        np.linalg.inv(np.cov(features.cpu().numpy().T))
        assert len(set(features[:, 0].argsort()[:20].tolist())) == 20
        assert len(set(features[:, 0].topk(500).indices.cpu().numpy())) == 500
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_the_detection_of_anomalies_finds_none(check_script):
    result = check_script("""
        torch.autograd.set_detect_anomaly(True)
        for (x,) in loader:
            train(x)
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_a_window_of_counts_that_refuses_assignments_is_moved_on(check_script):
    code = """
        class Window(list):
            def __setitem__(self, at, value):
                raise NotImplementedError

        window = Window(range(3))
        for step in range(3, 20_000):
            train(torch.zeros(8, 64))
            window.append(step)
            del window[0]
        assert window == [19_997, 19_998, 19_999]
    """
    result = check_script(code, rehearse=20)
    assert result.verdict == "fits" and result.loop.steps_rehearsed < 1000


def test_an_index_on_the_host_is_told_from_one_like_it_on_the_card(check_script):
    code = """
        train(torch.zeros(8, 64))
        table, on_card = torch.zeros(4, dtype=torch.uint8).cuda(), torch.empty(2**27, dtype=torch.long, device="cuda")
        on_host = on_card.cpu()
        table[on_card]
        table[on_host]
    """
    assert check_script(code).peak_allocated_bytes > 2 * 2**30
