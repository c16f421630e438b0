"""What a rank reports of its threads' waits for a CPU."""

from paceline_torch._measure import cpu_wait


def lost_ms_with_threads(count, folder, monkeypatch):
    """In a step in which each of that many threads has waited for 100 ms."""
    threads = [folder / "task" / str(number) for number in range(count)]

    def set_totals(ms):
        for thread in threads:
            thread.mkdir(parents=True, exist_ok=True)
            (thread / "schedstat").write_text(f"0 {ms * 10**6} 0")

    set_totals(1)
    monkeypatch.setattr(cpu_wait, "_ALL", folder / "task")
    monkeypatch.setattr(cpu_wait, "_OWN", threads[0] / ".." / "0")
    waits = cpu_wait.CpuWait()
    set_totals(10**6)  # so long a wait has all threads read from now on
    waits.end_step()
    set_totals(10**6 + 100)
    return waits.end_step()


def test_the_threads_of_many_idle_groups_do_not_add_up(tmp_path, monkeypatch):
    few, some, many = (lost_ms_with_threads(n, tmp_path / str(n), monkeypatch) for n in (4, 8, 80))

    assert 100 < few < some == many
