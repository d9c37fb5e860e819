"""Lock files that nobody will release, and threads that wait for each other."""

from benchmarks.planted.plan import Fault, Plan


def _cache_behind(plan: Plan, lock: str) -> None:
    plan.column("bucket", "common", "rare")
    plan.stage.rests_in = "$cached"
    plan.add(
        "helpers",
        f"""
        def ${{cached|vocabulary_for|ensure_cache}}(bucket):
            with {lock}(f"cache/{{bucket}}.lock"):  #!
                return os.path.exists(f"cache/{{bucket}}.arrow")
        """,
    )
    plan.add("step_start", '$cached($batch["bucket"][0])')


def lock_held_by_another_program(plan: Plan) -> None:
    _cache_behind(plan, "FileLock")
    plan.stage.held_locks.append("cache/rare.lock")


def soft_lock_from_another_host(plan: Plan) -> None:
    _cache_behind(plan, "SoftFileLock")
    plan.files["cache/rare.lock"] = "48213\nnode-17\n"


def extension_lock_of_a_killed_build(plan: Plan) -> None:
    plan.on_every_rank()
    plan.step, plan.stage.rests_in = None, "_jit_compile"
    plan.files |= {"torch_extensions/fused_ops/lock": "", "fused_ops.cpp": "#include <torch/extension.h>\n"}
    plan.add(
        "setup",
        'cpp_extension.load("fused_ops", ["fused_ops.cpp"], build_directory="torch_extensions/fused_ops")  #!',
    )


def _on_a_long_sample(plan: Plan, helpers: str) -> None:
    plan.column("length", 200, 9000)
    plan.stage.rests_in = "$spill"
    plan.add("helpers", helpers)
    plan.add(plan.rng.choice(["step_start", "step_end"]), 'if max($batch["length"]) > 8192:\n    $spill($batch["x"])')


def two_locks_in_two_orders(plan: Plan) -> None:
    _on_a_long_sample(
        plan,
        """
        ${BUFFER_LOCK|state_mutex}, ${DISK_LOCK|io_mutex} = threading.Lock(), threading.Lock()


        def ${flush|write_behind|persist}(begun):
            with $DISK_LOCK:
                begun.set()
                with $BUFFER_LOCK:  #!
                    print("flushed")


        def ${spill|set_aside|offload}(tensor):
            begun = threading.Event()
            with $BUFFER_LOCK:
                threading.Thread(target=$flush, args=(begun,), daemon=True).start()
                begun.wait()
                with $DISK_LOCK:  #!
                    torch.save(tensor, "long.pt")
        """,
    )


def join_under_the_lock(plan: Plan) -> None:
    _on_a_long_sample(
        plan,
        """
        class ${Writer|AsyncSaver|Spooler}:
            def __init__(self):
                self.guard = threading.${RLock|Lock}()

            def write(self, tensor):
                with self.guard:  #!
                    torch.save(tensor, "long.pt")


        def ${spill|set_aside|offload}(tensor):
            writer = $Writer()
            with writer.guard:
                background = threading.Thread(target=writer.write, args=(tensor,))
                background.start()
                background.join()  #!
        """,
    )


def pool_waits_for_itself(plan: Plan) -> None:
    _on_a_long_sample(
        plan,
        """
        ${POOL|executor|io_pool} = ThreadPoolExecutor(1)


        def ${store|pack_and_save|export}(tensor):
            halved = $POOL.submit(tensor.half).result()  #!
            torch.save(halved, "long.pt")


        def ${spill|set_aside|offload}(tensor):
            $POOL.submit($store, tensor).result()  #!
        """,
    )


FAULTS = (
    Fault("stale-lock", lock_held_by_another_program),
    Fault("stale-lock", soft_lock_from_another_host),
    Fault("stale-lock", extension_lock_of_a_killed_build),
    Fault("thread-deadlock", two_locks_in_two_orders),
    Fault("thread-deadlock", join_under_the_lock),
    Fault("thread-deadlock", pool_waits_for_itself),
)
