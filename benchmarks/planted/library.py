"""The part of a job that may live in a second file: its model, its data set and its helpers."""

from benchmarks.planted.plan import Plan
from benchmarks.planted.source import nest

# The layers of a block, and its forward. In the first three, all parameters have one size.
_BLOCKS = (
    (
        "self.${up|fc1|expand} = nn.Linear(n, n, bias=False)\nself.${down|fc2|shrink} = nn.Linear(n, n, bias=False)",
        "return $inputs + self.$down(F.gelu(self.$up($inputs)))",
    ),
    (
        "self.${gate|w_gate} = nn.Linear(n, n, bias=False)\nself.${value|w_in|lin} = nn.Linear(n, n, bias=False)",
        "return $inputs + torch.sigmoid(self.$gate($inputs)) * self.$value($inputs)",
    ),
    (
        "self.${query|wq} = nn.Linear(n, n, bias=False)\nself.${keys|wk} = nn.Linear(n, n, bias=False)",
        "scores = self.$query($inputs) @ self.$keys($inputs).T\nreturn $inputs + scores.softmax(-1) @ $inputs",
    ),
    (
        "self.${norm|ln} = nn.LayerNorm(n)\n"
        "self.${mlp|ffn} = nn.Sequential(nn.Linear(n, 3 * n), nn.ReLU(), nn.Linear(3 * n, n))",
        "return $inputs + self.$mlp(self.$norm($inputs))",
    ),
    (
        "self.${conv|local_mix} = nn.Conv1d(1, 1, 3, padding=1)\nself.${proj|dense} = nn.Linear(n, n)",
        "return self.$proj(self.$conv($inputs[:, None])[:, 0]).tanh()",
    ),
)


def _model(plan: Plan) -> str:
    layers, forward = plan.rng.choice(_BLOCKS[:3] if plan.equal_layers else _BLOCKS)
    parameter = f", {plan.forward_argument[0]}" if plan.forward_argument else ""
    return nest(
        f"""
        class $Block(nn.Module):
            def __init__(self, n):
                super().__init__()
                <layers>

            def forward(self, $inputs):
                <forward>


        class $Net(nn.Module):
            def __init__(self, n={plan.width}):
                super().__init__()
                self.${{stem|embed|front|intake}} = $Block(n)
                <extra_layers>
                self.${{blocks|layers|trunk}} = nn.ModuleList($Block(n) for _ in range({plan.rng.randint(1, 4)}))
                self.${{head|readout|out_proj}} = nn.Linear(n, n, bias={not plan.equal_layers})

            def forward(self, $inputs{parameter}):
                $hidden = self.$stem($inputs)
                <extra_forward>
                for $part in self.$blocks:
                    $hidden = $part($hidden)
                return self.$head($hidden)
        """,
        layers=layers,
        forward=forward,
        extra_layers=plan.code("model_init"),
        extra_forward=plan.code("model_forward"),
    )


def _data(plan: Plan) -> str:
    return nest(
        """
        class $Shard(Dataset):
            def __init__(self, number):
                with open(f"$data/part-{number}.jsonl") as lines:
                    self.$rows = [json.loads(line) for line in lines]

            def __len__(self):
                return len(self.$rows)

            def __getitem__(self, index):
                $row = self.$rows[index]
                <getitem>
                return $row


        def $collate($rows):
            columns = {key: [$row[key] for $row in $rows] for key in $rows[0]}
            return {**columns, "x": torch.tensor(columns["x"]), "y": torch.tensor(columns["y"])}
        """,
        getitem=plan.code("getitem"),
    )


# The runner reads these files to learn how far each rank has come.
_JOURNAL = """\
def $track(event):
    with open(f"events-{os.environ['RANK']}.log", "a") as log:
        log.write(f"{os.getpid()} {event}\\n")"""


def library(plan: Plan) -> str:
    parts = [_model(plan), _data(plan), _JOURNAL, plan.code("helpers")]
    plan.rng.shuffle(parts)
    return "\n\n\n".join(filter(None, parts))
