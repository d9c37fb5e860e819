"""The tests that only `python -m tests --all` runs. Each is slow, and varies a case that a quicker test covers."""

import pytest

# Those that every run starts: one for each signature and framework, under one timing.
# The fast tests read the others' recordings.
USUAL_SCENARIOS = {
    "trainer-qwen",
    "generate",
    "trainer-logs",
    "slices-sleep",
    "main-checkpoint-zero2",
    "accelerate-short",
    "head-zero1",
    "lightning-unused",
    "p2p-exchange",
    "crossed-kind",
    "purpose-afar",
    "purpose-thread",
    "host-fetch",
    "host-held-fsdp",
    "host-order",
    "host-build",
    "rank-crash",
    "rank-stop-zero3",
    "rank-inspect",
    "exit-thread",
    "join-too-few",
    "rank-pause",
    "stages-short",
    "engine-eval",
    "server-stuck",
    "sync-stuck",
}
# Few, since their ranks spin and starve the jobs beside them.
USUAL_ON_NCCL = {"speech-one-of-two", "uneven-nan-ddp", "head-fsdp2", "ahead-spin", "hook-grpo-gather"}
USUAL_PROJECTS = {"clip_and_still_chat", "qwen_vl_sft"}

# By module: a test, or one case of it. A whole module carries the marker itself.
TESTS = {
    "end_to_end/test_real_tools.py": [
        "test_dumps_agree_with_the_live_look[router-folders1]",
        "test_dumps_agree_with_the_live_look[lookalike-loader-folders2]",
    ],
    "supervise/cluster/test_host_faults.py": [
        "test_one_srun_reaches_many_nodes_and_is_split_around_a_frozen_one",
        "test_watch_keeps_its_connections_outlasts_a_frozen_host_and_ends_with_the_job",
    ],
    "supervise/cluster/test_ssh_and_slurm.py": ["test_cut_link_and_then_a_dead_host"],
    "end_to_end/test_hung_or_slow.py": [
        "test_job_that_keeps_moving_survives_dump_watch_and_a_short_stall_time",
        "test_healthy_job_is_never_hung_and_trains_to_the_same_loss",
        "test_provable_deadlock_is_ended_with_defaults[mismatch-in-ddp-torchrun]",
        "test_srun_is_followed_to_ranks_on_this_host_or_else_gets_advice",
        "test_deadlock_under_nccls_timing_is_ended_with_defaults[ahead-shorter]",
        "test_deadlock_under_nccls_timing_is_ended_with_defaults[ahead-ring]",
        "test_deadlock_under_nccls_timing_is_ended_with_defaults[uneven-short-ddp]",
        "test_deadlock_under_nccls_timing_is_ended_with_defaults[speech]",
        "test_look_alike_under_nccls_timing_finishes[ahead]",
        "test_look_alike_under_nccls_timing_finishes[checkpoint]",
    ],
    "end_to_end/test_install.py": ["test_demo_runs_when_installed[git_url-3.13]"],
    "collect/discovery/test_launchers.py": [
        "test_from_the_launcher_and_from_a_rank[torch.distributed.launch]",
        "test_from_the_launcher_and_from_a_rank[fork]",
        "test_shell_above_that_carries_a_rank_of_its_own[spawn]",
    ],
    "end_to_end/test_parallelism.py": [
        "test_job_that_trains_is_progressing_and_each_rank_has_its_place[staged_engine.py-axes1]",
        "test_job_that_trains_is_progressing_and_each_rank_has_its_place[sliced.py-axes2]",
    ],
    "end_to_end/test_patience.py": [
        "test_work_that_the_wait_may_lead_to_is_progress[server]",
        "test_job_that_waits_on_purpose_is_told_of_and_finishes[poll]",
    ],
    "supervise/run/test_scope.py": ["test_launcher_uses_its_restart[hangs-again]"],
    "end_to_end/test_device_fault.py": ["test_ranks_that_wait_on_their_cards[has_only_harmless_faults]"],
    "agent/test_recorder.py": [
        "test_a_swap_that_crashes_keeps_the_jobs_status",
        "test_losses_and_graphs_are_the_same_without_the_agent[zero3]",
    ],
    "collect/remote/test_slurm.py": [
        "test_step_gets_all_the_jobs_cards_on_each_node[-N2 --gpus=a100:4-expected1]",
        "test_step_gets_all_the_jobs_cards_on_each_node[-N2 --gres=gpu:1-expected3]",
    ],
    "testbed/test_timing.py": [
        "test_the_watchdog_ends_a_rank_that_waits",
        "test_nvml_names_a_neighbour_while_it_lives",
    ],
}


def mark(items, folder, modules_are_whole):
    """An entry that matches nothing is an error: its test was renamed, and would slow every run again."""
    stale = []
    for module, names in TESTS.items():
        own = [item for item in items if item.path == folder / module]
        for name in names:
            matches = [item for item in own if name in (item.name, item.originalname)]
            for item in matches:
                item.add_marker(pytest.mark.exhaustive)
            if not matches and ((own and modules_are_whole) or not (folder / module).exists()):
                stale.append(f"{module}::{name}")
    if stale:
        raise pytest.UsageError(f"tests/exhaustive.py lists tests that do not exist: {', '.join(stale)}")
