"""What a guess does to the verdict on a script."""

from checking import MIB

SMALL_CARD = {"name": "t4", "memory": "600MiB", "overhead": "100MiB"}
STEPS = "for (x,), _ in zip(loader, range(4)):"


def test_an_overflow_that_rests_on_an_upper_bound_is_unknown_and_names_its_key(check_script):
    code = f"""
        {STEPS}
            train(x)
            scores = torch.randn(2**20, device="cuda")
            scores[scores > 4][:, None].repeat(1, 256)
    """
    result = check_script(code, gpu=SMALL_CARD)
    assert (result.verdict, result.failure) == ("unknown", None)
    assert [(guess.direction, guess.key) for guess in result.guesses if guess.is_doubt] == [("over", "bounds")]
    line = result.guesses[0].line.rpartition("/")[2]
    assert check_script(code, gpu=SMALL_CARD, bounds={line: 1000}).verdict == "fits"


def test_an_overflow_beside_an_upper_bound_is_still_oom(check_script):
    code = f"""
        {STEPS}
            train(x)
            scores = torch.randn(100, device="cuda")
            scores[scores > 4]
            torch.empty(2**28, device="cuda")
    """
    assert check_script(code, gpu=SMALL_CARD).verdict == "oom"


def test_printing_the_free_memory_is_no_doubt(check_script):
    result = check_script(f"""
        {STEPS}
            train(x)
            print(torch.cuda.mem_get_info())
    """)
    assert (result.verdict, result.doubts) == ("fits", [])


def test_gradients_far_above_the_weights_are_never_oom(check_script):
    code = """
        kept = []
        for epoch in range(2):
            for (x,) in loader:
                model(x.cuda()).square().mean().backward()
                kept.append(model[2].weight.grad)
                optimizer.zero_grad()
    """
    result = check_script(code, gpu=SMALL_CARD)
    assert (result.verdict, result.fault) == ("unknown", "oomcheck")
    assert "of gradients for" in result.reason and result.peak_allocated_bytes > 600 * MIB


def test_a_survey_that_was_cut_short_is_a_doubt_though_its_batches_were_alike(check_script):
    result = check_script(
        """
        import time
        class Slow:
            def __len__(self): return 10_000
            def __getitem__(self, index):
                time.sleep(0.01)
                return torch.zeros(5000 if index == 9_003 else 10, 64)
        for x in DataLoader(Slow()):
            train(x)
        """,
        survey_timeout=0.2,
        rehearse=30,
    )
    assert (result.verdict, result.exit_code()) == ("unknown", 3)
    assert [guess.key for guess in result.guesses if guess.is_doubt] == ["survey_timeout"]
