from ringfold.process import heap
from ringfold.process.heap import HeapCeiling


def test_the_heap_is_trimmed_only_after_a_loss_and_then_only_when_it_creeps(monkeypatch):
    def trims_at(resident):
        before = len(trims)
        monkeypatch.setattr(heap, "_resident_bytes", lambda: resident)
        ceiling.enforce()
        return len(trims) > before

    trims, ceiling, large = [], HeapCeiling(), 2**50
    monkeypatch.setattr(heap, "_trim", lambda real=heap._trim: trims.append(real()))
    assert heap._resident_bytes() > 2**20 and not trims_at(large)
    ceiling.set_at_peak()
    # What the first pass on a trimmed heap takes is needed, however much it is.
    assert list(map(trims_at, [large, large, 2 * large, large, large])) == [0, 0, 1, 0, 0]
