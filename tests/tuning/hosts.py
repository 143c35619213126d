"""Made-up /proc and /sys trees."""

V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
EIGHT = list(range(8))


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def siblings(*cores):
    return {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": ",".join(map(str, core))
        for core in cores
        for cpu in core
    }


FOUR_CORES = siblings((0, 4), (1, 5), (2, 6), (3, 7))


def cgroup(files, group="/"):
    """Of version 2."""
    return {"proc/self/mountinfo": V2_MOUNT, "proc/self/cgroup": f"0::{group}"} | {
        f"sys/fs/cgroup/{name}": content for name, content in files.items()
    }
