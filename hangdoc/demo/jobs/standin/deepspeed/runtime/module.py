"""As much of torch.nn.Module as the demo needs."""


class Tensor:
    def __add__(self, other: object) -> "Tensor":
        return Tensor()


class Parameter:
    def __init__(self, size: int) -> None:
        self.ds_numel = size


class Module:
    def __init__(self, **children: "Module") -> None:
        self._modules = children
        self._parameters: dict[str, Parameter] = {}
        self.applied_pre_backward_ref_cnt = 0
        self.offload = None
        vars(self).update(children)

    def __call__(self, *inputs: object) -> Tensor:
        return self._call_impl(*inputs)

    def _call_impl(self, *inputs: object) -> Tensor:
        self.offload.pre_sub_module_forward_function(self)
        output = self.forward(*inputs)
        self.applied_pre_backward_ref_cnt += 1
        return output


class Layer(Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._parameters["weight"] = Parameter(size)

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor
