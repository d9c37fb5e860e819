"""The scripts. `<name>` on a line is a part, `@name@` a value, and `$name` a drawn identifier."""

TRAINING = """
def ${decode|read_sample|unpack|parse_row}($row):
    <reading>
    return torch.randn(4, 8)


def ${tokenize|augment|featurize|normalize}($batch):
    <preparing>
    return $batch["values"]@upload@


def ${attend|mix_tokens|scan_sequence}($hidden, length):
    <bulk>
    return torch.tanh($hidden)


<helper>
class $Shard(Dataset):
    def __init__(self, path):
        with open(path) as file:
            self.$rows = json.load(file)

    def __len__(self):
        return len(self.$rows)

    def __getitem__(self, index):
        $row = self.$rows[index]
        values = $decode($row)@reading@
        return {**$row, "values": values}


class $Block(nn.Linear):
    def forward(self, $hidden):
        return $hidden + super().forward($hidden).relu()


class $Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = $Block(8, 8), nn.Linear(8, 1, bias=False)

    def forward(self, $inputs, $batch):
        $hidden = self.body($inputs)
        <in_forward>
        $hidden = $attend($hidden, $batch["tokens"])@bulk@
        return self.head($hidden)


def $main():
    <init>
    $rank, $world = dist.get_rank(), dist.get_world_size()
    <setup>
    $model = $Net()
    <wrap>
    $loader = DataLoader($Shard(f"$data/{$rank}.json"), batch_size=None@workers@)
    for $epoch in range(100):
        for $step, $batch in enumerate($loader, $epoch * len($loader)):@reading@
            <before>
            $inputs = $tokenize($batch)@preparing@
            $loss = $model($inputs, $batch).pow(2).mean()
            <backward>
            <update>
            <read>
            <after>
            print(f"rank {$rank} step {$step} done at {time.time():.3f}", flush=True)
"""

PIPELINE = """
<imports>
LAYERS = @layers@
MICROBATCHES = 4


class $Net(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))
        self.length = 0

    def forward(self, $hidden):
        for layer in self.layers:
            time.sleep(self.length * 1e-5)
            $hidden = torch.tanh(layer($hidden))
        return $hidden


def $main():
    dist.init_process_group("gloo")
    $rank, $world = dist.get_rank(), dist.get_world_size()
    first, last = $rank == 0, $rank == $world - 1
    $model = $Net(LAYERS[$rank])
    $optimizer = torch.optim.SGD($model.parameters(), lr=1e-3)
    <setup>
    with open(f"$data/{$rank}.json") as file:
        $rows = json.load(file)
    for $step, $row in enumerate($rows * 100):
        $model.length = $row["tokens"]
        $inputs, losses = torch.randn(2 * MICROBATCHES, 8), []
        <schedule>
        $optimizer.step()
        $optimizer.zero_grad()
        if last:
            $loss = sum(losses)
            <read>
        print(f"rank {$rank} step {$step} done at {time.time():.3f}", flush=True)
"""

SCHEDULES = {
    "pipelining": {
        "imports": "from torch.distributed import pipelining\n ",
        "setup": """
like = torch.zeros(2, 8, requires_grad=True)
shapes = {"input_args": like.detach() if first else like, "output_args": like}
stage = pipelining.PipelineStage($model, $rank, $world, like.device, **shapes)
schedule = pipelining.${ScheduleGPipe|Schedule1F1B}(stage, MICROBATCHES, loss_fn=F.mse_loss)""",
        "schedule": """
if first:
    schedule.step($inputs)
elif last:
    schedule.step(target=$inputs, losses=losses)
else:
    schedule.step()""",
    },
    "send-recv": {
        "schedule": """
kept = []
for $part in $inputs.chunk(MICROBATCHES):
    if not first:
        $part = torch.empty_like($part)
        dist.recv($part, $rank - 1)
    $hidden = $model($part.requires_grad_())
    kept.append(($part, $hidden))
    if not last:
        dist.send($hidden.detach(), $rank + 1)
for $part, $hidden in kept:
    if last:
        losses.append($hidden.pow(2).mean())
        losses[-1].backward()
    else:
        gradient = torch.empty_like($hidden)
        dist.recv(gradient, $rank + 1)
        $hidden.backward(gradient)
    if not first:
        dist.send($part.grad, $rank - 1)"""
    },
}

ASYNC = """
$loss.backward()
pending = [dist.all_reduce($param.grad, async_op=True) for $param in $model.parameters()]
for handle in pending:
    handle.wait()"""

READS = (
    "${latest|current|scalar} = $loss.item()",
    "$latest = float($loss.detach())",
    'print("loss", $loss.detach())',
    'if $loss > 1e6:\n    raise RuntimeError("the loss has diverged")',
)
RARE_READ = 'if $step % 5 == 0:\n    print(f"loss {$loss.item():.4f}")'

# Of each kind that calls a function of its own: the part that has the call, its condition, and the function.
_LOG = "${log_metrics|report|write_summary|log_step}"
CALLS = {
    "data-condition": ("before", '$batch["extra"] > 0', "${repair|resample|transcode|refetch}"),
    "rank-condition": ("before", "$rank == @slow@", "${verify|audit|deduplicate|rebalance}"),
    "in-forward": ("in_forward", '$batch["extra"] > 0', "${route_overflow|encode_images|retrieve}"),
    "logging": ("after", "@main@", _LOG),
    "logging-sometimes": ("after", "@main@ and $step % @period@ == 0", _LOG),
    "checkpoint": ("after", "$step % @period@ == 0 and @main@", "${save_checkpoint|save_state|snapshot}"),
}
