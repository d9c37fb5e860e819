"""A rank, or its DataLoader worker, that waits for a person, a file, a server or a child."""

from benchmarks.planted.faults.steps import poison
from benchmarks.planted.plan import Fault, Plan


def _read_attachment(plan: Plan) -> str:
    """A named pipe with no writer stands in for a file on a dead mount."""
    plan.column("path", "media/0001.bin", "media/0417.bin")
    plan.files["media/0001.bin"] = "0" * 16
    plan.stage.fifos.append("media/0417.bin")
    plan.stage.rests_in = "$read_blob"
    plan.add(
        "helpers",
        """
        def ${read_blob|load_clip|open_asset}(path):
            with open(path, "rb") as blob:  #!
                return len(blob.read())
        """,
    )
    return "$read_blob"


def _download(plan: Plan) -> str:
    plan.column("path", None, "objects/0417")
    plan.stage.silent_server, plan.stage.rests_in = True, "$download"
    plan.add(
        "helpers",
        """
        def ${download|fetch_remote|pull}(key):
            if key is None:
                return 0
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{os.environ['SERVICE_PORT']}/{key}") as reply:  #!
                return len(reply.read())
        """,
    )
    return "$download"


def _in_a_worker(plan: Plan, reader: str) -> None:
    plan.workers = plan.rng.randint(1, 2)
    plan.add("getitem", f'$row = {{**$row, "size": {reader}($row["path"])}}')


def worker_reads_a_dead_file(plan: Plan) -> None:
    _in_a_worker(plan, _read_attachment(plan))


def worker_downloads(plan: Plan) -> None:
    _in_a_worker(plan, _download(plan))


def worker_retries_for_ever(plan: Plan) -> None:
    plan.column("path", "media/0001.bin", "media/lost.bin")
    plan.files["media/0001.bin"] = "0" * 16
    plan.stage.rests_in = "$with_retries"
    plan.add(
        "helpers",
        """
        def ${with_retries|robust_size|stat_patiently}(path):
            while True:  #!
                try:
                    return os.path.getsize(path)  #!
                except OSError:
                    time.sleep(2)  #!
        """,
    )
    _in_a_worker(plan, "$with_retries")


def debugger_on_nan(plan: Plan) -> None:
    poison(plan)
    plan.stage.rests_in = "cmdloop"
    call = plan.rng.choice(["breakpoint()", "pdb.set_trace()"])
    plan.add("after_loss", f'if $loss.isnan():\n    {call}  #!\n    print("bad loss")')


def forgotten_breakpoint(plan: Plan) -> None:
    plan.stage.rests_in = "cmdloop"
    plan.add("step_end", f"if {plan.on_one_rank()} and {plan.due()}:\n    breakpoint()  #!")


def question_before_overwriting(plan: Plan) -> None:
    plan.files["best.pt"] = ""
    plan.stage.rests_in = "$confirm"
    plan.add(
        "helpers",
        """
        def ${confirm|may_overwrite|ask_first}(path):
            return not os.path.exists(path) or input(f"overwrite {path}? ") == "y"  #!
        """,
    )
    chosen = plan.on_one_rank()
    plan.add("step_end", f'if {plan.due()} and {chosen} and $confirm("best.pt"):\n    torch.save($loss, "best.pt")')


def _in_the_rank(plan: Plan, reader: str) -> None:
    plan.add("step_start", f'${{sizes|n_bytes}} = [{reader}(each) for each in $batch["path"]]')


def rank_reads_a_dead_file(plan: Plan) -> None:
    _in_the_rank(plan, _read_attachment(plan))


def rank_downloads(plan: Plan) -> None:
    _in_the_rank(plan, _download(plan))


def tracker_never_answers(plan: Plan) -> None:
    plan.stage.silent_server, plan.stage.rests_in = True, "$post"
    plan.add(
        "helpers",
        """
        def ${post|push_metric|tell_tracker}(number):
            with socket.create_connection(("127.0.0.1", int(os.environ["SERVICE_PORT"]))) as link:
                link.sendall(f"loss {number}".encode())
                return link.recv(16)  #!
        """,
    )
    plan.add("step_end", f"if {plan.on_one_rank()} and {plan.due()}:\n    $post($loss.item())")


def child_fills_its_pipe(plan: Plan) -> None:
    plan.stage.rests_in = "$archive"
    plan.add(
        "helpers",
        """
        def ${archive|sync_outputs|run_hook}():
            tool = subprocess.Popen(["seq", "1000000"], stdout=subprocess.PIPE)  #!
            tool.wait()  #!
            return tool.stdout.read()
        """,
    )
    plan.add("step_end", f"if {plan.on_one_rank()} and {plan.due()}:\n    $archive()")


FAULTS = (
    Fault("dataloader-stall", worker_reads_a_dead_file),
    Fault("dataloader-stall", worker_downloads),
    Fault("dataloader-stall", worker_retries_for_ever),
    Fault("debugger-prompt", debugger_on_nan),
    Fault("debugger-prompt", forgotten_breakpoint),
    Fault("debugger-prompt", question_before_overwriting),
    Fault("blocking-io", rank_reads_a_dead_file),
    Fault("blocking-io", rank_downloads),
    Fault("blocking-io", tracker_never_answers),
    Fault("blocking-io", child_fills_its_pipe),
)
