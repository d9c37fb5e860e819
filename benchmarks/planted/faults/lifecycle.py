"""Ranks that never join, die, are stopped, or never leave."""

from dataclasses import replace

from benchmarks.planted.frameworks import with_open_loop
from benchmarks.planted.plan import Fault, Intrusion, Plan


def _mark_the_init(plan: Plan) -> None:
    plan.step = None
    plan.framework = replace(plan.framework, init=f"{plan.framework.init}  #!")


def world_larger_than_the_launch(plan: Plan) -> None:
    _mark_the_init(plan)
    claimed = plan.world + plan.rng.randint(1, 2)
    plan.stage.env["WORLD_SIZE"] = str(claimed)
    plan.suspects = list(range(plan.world, claimed))


def each_rank_picks_a_port(plan: Plan) -> None:
    _mark_the_init(plan)
    plan.suspects = list(range(1, plan.world))
    # The socket stays bound, so that the port cannot become another program's.
    plan.add(
        "helpers",
        """
        def ${free_port|pick_port|unused_port}(reserved=[]):
            probe = socket.socket()
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", 0))
            reserved.append(probe)
            return probe.getsockname()[1]
        """,
    )
    plan.add("before_init", 'os.environ["MASTER_PORT"] = str($free_port())  #!')


def error_behind_a_barrier(plan: Plan) -> None:
    plan.column("label", "cat", "ocelot")
    plan.add("step_start", '${classes|targets} = [{"cat": 0, "dog": 1}[each] for each in $batch["label"]]  #!')
    plan.add("cleanup", "finally:\n    dist.barrier()  #!")


def error_behind_an_emergency_save(plan: Plan) -> None:
    plan.column("length", 128, 70_000)
    plan.add(
        "helpers",
        """
        def ${check_lengths|verify|assert_fits}(lengths):
            if max(lengths) > 4096:
                raise ValueError(f"a sequence of {max(lengths)} tokens does not fit")  #!


        def ${emergency_save|on_failure|salvage}():
            dist.barrier()  #!
            torch.save({"clean": False}, "interrupted.pt")
        """,
    )
    plan.add("step_start", '$check_lengths($batch["length"])  #!')
    plan.add("cleanup", "except Exception:\n    $emergency_save()  #!\n    raise")


def _from_outside(plan: Plan, intrusion: Intrusion) -> None:
    plan.epochs = 100_000
    plan.stage.intrusion = intrusion


def _uploader_process(plan: Plan, *, daemon: bool) -> str:
    plan.add(
        "helpers",
        f"""
        def ${{upload_forever|mirror|ship_checkpoints}}(inbox):
            while True:
                print("uploading", inbox.get()){"" if daemon else "  #!"}
        """,
    )
    return f"multiprocessing.Process(target=$upload_forever, args=(multiprocessing.Queue(),), daemon={daemon}).start()"


def killed_with_a_surviving_child(plan: Plan) -> None:
    # The child holds the rank's sockets open, so neither gloo nor the launcher sees the death.
    plan.suspects = plan.suspects[:1]
    plan.add("after_wrap", _uploader_process(plan, daemon=True))
    _from_outside(plan, "kill")


def stopped_by_a_signal(plan: Plan) -> None:
    _from_outside(plan, "stop")


def held_by_a_tracer(plan: Plan) -> None:
    _from_outside(plan, "trace")


def _left_running(plan: Plan, start: str, rests_in: str) -> None:
    plan.step, plan.stage.at_exit, plan.stage.rests_in = None, True, rests_in
    if plan.rng.random() < 0.5:
        plan.on_every_rank()
        plan.add("setup", f"{start}  #!")
    else:
        plan.add("setup", f"if {plan.on_one_rank()}:\n    {start}  #!")


def thread_that_is_no_daemon(plan: Plan) -> None:
    plan.add(
        "helpers",
        """
        def ${drain|write_summaries|log_worker}(inbox):
            while (message := inbox.get()) is not None:  #!
                print(message)
        """,
    )
    _left_running(plan, "threading.Thread(target=$drain, args=(queue.Queue(),)).start()", "_shutdown")


def monitor_that_is_never_stopped(plan: Plan) -> None:
    plan.add(
        "helpers",
        """
        class ${Monitor|LoadSampler|Telemetry}(threading.Thread):
            def run(self):
                while True:  #!
                    self.load = os.getloadavg()
                    time.sleep(5)  #!
        """,
    )
    _left_running(plan, "$Monitor().start()", "_shutdown")


def child_that_is_no_daemon(plan: Plan) -> None:
    _left_running(plan, _uploader_process(plan, daemon=False), "_exit_function")


FAULTS = (
    Fault("rendezvous-incomplete", world_larger_than_the_launch, with_open_loop()),
    Fault("rendezvous-incomplete", each_rank_picks_a_port, with_open_loop()),
    Fault("rank-died", error_behind_a_barrier),
    Fault("rank-died", error_behind_an_emergency_save),
    Fault("rank-died", killed_with_a_surviving_child, with_open_loop()),
    Fault("rank-stopped", stopped_by_a_signal),
    Fault("rank-stopped", held_by_a_tracer),
    Fault("teardown-hang", thread_that_is_no_daemon),
    Fault("teardown-hang", monitor_that_is_never_stopped),
    Fault("teardown-hang", child_that_is_no_daemon),
)
