import pytest

from lowtide.cli import batches


@pytest.mark.parametrize("start", [1, 32, 5000])
@pytest.mark.parametrize("budget", [90, 305, 340, 1000, 80_000, 10**12])
def test_few_samples_find_nearly_the_largest_batch(start, budget):
    def need(rows):
        """As where a small batch peaks in the optimizer, and a large one in the backward pass."""
        return 100 + max(200 + rows, 50 + 10 * rows)

    needs = {0: 100, start: need(start)}
    found = batches.largest_sampled(needs, budget, need)
    truth = max(0, min(budget - 300, (budget - 150) // 10, batches.MOST_ROWS))
    assert 0.94 * truth <= found <= truth
    if truth > 50:  # well past the bend
        assert len(needs) - 2 <= 3
