import pytest

from benchmarks.digits import accuracies


@pytest.mark.usefixtures("full_precision")
def test_training_wins_back_what_compression_loses_on_handwritten_digits():
    pairs = {"2:4, sr_ste": "2:4, untrained", "int4, quantization_aware": "int4, untrained"}
    found = accuracies(["dense", *pairs, *pairs.values()], seeds=[1])
    assert found["dense"] > 95
    for trained, untrained in pairs.items():
        assert found[untrained] < found["dense"] - 1 < found[trained], found
