"""The spill folder, the meters, and sizes as users type them."""

import pytest

from tightfit.engine.memory import process, spill_dir
from tightfit.engine.memory.available import available_ram
from tightfit.engine.memory.spill_dir import choose_spill_dir, filesystem_type
from tightfit.engine.spec.budget import Budget, format_bytes, parse_budget
from tightfit.engine.spec.errors import ConfigError

MIB = 2**20


def test_a_spill_dir_in_ram_is_refused(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text("/dev/sda / ext4 rw 0 0\ntmpfs /my\\040ram tmpfs rw 0 0\n")
    assert filesystem_type(tmp_path / "/my ram/spill", mounts) == "tmpfs"
    assert filesystem_type(tmp_path / "/my ramble", mounts) == "ext4"
    if filesystem_type(tmp_path / "/dev/shm") == "tmpfs":
        with pytest.raises(ConfigError, match="in RAM"):
            choose_spill_dir("/dev/shm/spill")


def test_a_spill_dir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="spill_dir"):
        choose_spill_dir(str(tmp_path / "file"))


def machine(root, files):
    for name, text in {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return available_ram(root)


def test_without_a_cgroup_limit_available_ram_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n", "sys/fs/cgroup/memory.current": "5\n"}
    assert machine(tmp_path, files) == 8000 * 1024


def test_a_v2_limit_on_an_ancestor_binds_and_the_page_cache_counts_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/jobs/mine\n",
        "sys/fs/cgroup/jobs/memory.max": "5000\n",
        "sys/fs/cgroup/jobs/memory.current": "3000\n",
        "sys/fs/cgroup/jobs/memory.stat": "anon 2000\ninactive_file 700\nactive_file 300\n",
    }
    assert machine(tmp_path, files) == 3000


def test_a_v1_limit_binds_inside_a_container(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "1500\n",
    }
    assert machine(tmp_path, files) == 2500


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("2GiB", Budget(2**31)),
        ("1.5GB", Budget(1_500_000_000)),
        ("800 mb", Budget(800_000_000)),
        ("50 %", Budget(share=0.5)),
        (0.25, Budget(share=0.25)),
        ("Auto", Budget()),
    ],
)
def test_a_budget_is_read_as_typed(text, budget):
    assert parse_budget(text) == budget


@pytest.mark.parametrize("text", ["4000", "-1GiB", "0", "lots", "nan", "inf", "1,5GB", "2G", "150%", ""])
def test_an_unclear_budget_is_named(text):
    with pytest.raises(ConfigError, match="budget="):
        parse_budget(text)


def test_a_suggested_budget_is_rounded_up():
    assert format_bytes(100 * MIB + 1, round_up=True) == "101MiB"


def test_memory_high_binds_where_it_is_below_the_limit(tmp_path):
    files = {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": "max\n",
        "sys/fs/cgroup/memory.high": "4000\n",
        "sys/fs/cgroup/memory.current": "1000\n",
    }
    assert machine(tmp_path, files) == 3000


def test_a_mapping_with_pages_in_swap_is_not_clean(tmp_path):
    mapping = "{}000-f000 r--p 00000000 fe:00 7   /lib/{}.so\nAnonymous: {} kB\nSwap: {} kB\nSwapPss: 0 kB\n"
    smaps = tmp_path / "smaps"
    cases = [(1, "clean", 0, 0), (2, "written", 4, 0), (3, "swapped", 0, 4)]
    smaps.write_text("".join(mapping.format(*case) for case in cases))
    assert [path for *_, path in process.clean_mappings(smaps)] == ["/lib/clean.so"]


def test_the_default_spill_dir_is_not_on_the_network(monkeypatch, tmp_path):
    home = choose_spill_dir(None)
    monkeypatch.setattr(spill_dir, "filesystem_type", lambda folder: "nfs4" if folder == home else "ext4")
    assert choose_spill_dir(None) != home
    assert choose_spill_dir(str(home)) == home
