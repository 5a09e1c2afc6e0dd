from thinwire.device.allowance import Allowance


def allowance(folder, month, limit=1_000_000):
    return Allowance(folder / "usage.json", limit, lambda: month)


def test_a_power_cut_forgets_nothing_and_a_clean_stop_costs_nothing(tmp_path):
    first = allowance(tmp_path, "2026-12")
    for _ in range(100):
        first.charge(700)
        assert first.used <= allowance(tmp_path, "2026-12").used <= first.used + 20_000
    first.save()
    assert allowance(tmp_path, "2026-12").used == 70_000


def test_only_a_later_month_starts_from_zero(tmp_path):
    allowance(tmp_path, "2026-12").charge(500_000)
    assert allowance(tmp_path, "1970-01").used == 520_000
    assert allowance(tmp_path, "2027-01").used == 0


def test_it_warns_once_and_keeps_a_reserve(tmp_path, caplog):
    usage = allowance(tmp_path, "2026-12")
    usage.charge(800_000)
    assert not caplog.messages
    usage.charge(44_000)
    assert (usage.fits(99_000), usage.fits(101_000)) == (True, False)  # 46 kB are the reserve.
    usage.charge(110_001)
    assert not usage.fits()
    assert caplog.messages == ["Warning: 0.84 of its monthly-megabytes=1 are used."]
    assert allowance(tmp_path, "2026-12", limit=0).fits(10**12)


def test_a_clock_that_was_ahead_frees_nothing_and_does_not_stop_the_renewal(tmp_path):
    def used_after(month, size=0):
        usage = allowance(tmp_path, month)
        usage.charge(size)
        usage.save()
        return usage.used

    assert [used_after("2026-03", 500), used_after("2031-07", 20)] == [500, 20]
    assert [used_after("2026-03"), used_after("2026-04", 7)] == [520, 0 + 7]
    assert [used_after("2026-03"), used_after("2026-04")] == [527, 7]  # It booted a little behind.
