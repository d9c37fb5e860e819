from deepspeed.runtime.module import Module, Tensor
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator


class DeepSpeedZeRoOffload:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.param_coordinator = PartitionedParameterCoordinator()
        modules = [module]
        for ds_id, each in enumerate(modules):
            each.ds_id, each.offload = ds_id, self
            modules += each._modules.values()

    def pre_sub_module_forward_function(self, sub_module: Module) -> None:
        if sub_module is self.module:
            self.param_coordinator.reset_step()
        self.param_coordinator.fetch_sub_module(sub_module)


class DeepSpeedEngine:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.optimizer = DeepSpeedZeRoOffload(module)
        self.global_steps = self.micro_steps = 0

    def __call__(self, *inputs: object) -> Tensor:
        return self.module(*inputs)

    def step(self) -> None:
        self.global_steps += 1
        self.micro_steps += 1
