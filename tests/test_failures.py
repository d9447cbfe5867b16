"""The public reports of configs/failures/README.md."""

from checking import GIB, assumes, checked


def test_deepspeech2_fails_in_the_tail_of_a_sorted_epoch():
    result = checked("failures/deepspeech2.yaml", search=True)
    assert result.verdict == "oom"
    assert 0.9 * result.run.steps < result.failure.step <= result.run.steps
    assert 0 < result.max_safe_batch_size < result.run.batch_size
    assert checked("failures/deepspeech2.yaml", {"batch_size": result.max_safe_batch_size}).verdict == "fits"


def test_asg_asks_for_the_reported_93_gib():
    result = checked("failures/asg.yaml")
    assert (result.verdict, result.failure.phase) == ("oom", "loss")
    assert result.failure.shape == [385, 32, 1426, 1426]
    assert f"{result.failure.request_bytes / GIB:.2f}" == "93.33"
    assert "square of the classes" in result.failure.note


def test_asg_at_batch_2_fails_in_backward():
    assert checked("failures/asg.yaml", {"batch_size": 2}).failure.phase == "backward"


def test_the_character_lstm_is_no_false_alarm():
    result = checked("failures/char-lstm.yaml")
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes < 2 * GIB


def test_the_stereo_network_shows_far_more_than_it_needs():
    result = checked("failures/stereo.yaml", search=True)
    assert result.verdict == "fits"
    assert result.nvidia_smi_bytes > 2 * result.need_bytes
    assert any("cudnn_benchmark" in note for note in result.notes)
    assert result.need_bytes < result.smallest_card.capacity_bytes <= 12 * GIB


def test_the_stretched_clip_still_fits():
    result = checked("failures/tempo-augmentation.yaml")
    assert result.verdict == "fits"
    assert 3000 < result.worst_batch.dims["frames"] <= 3000 * 1.176
    assert assumes(result, "made up")
