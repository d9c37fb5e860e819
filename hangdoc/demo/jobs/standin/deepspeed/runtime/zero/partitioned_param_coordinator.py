from enum import Enum

from deepspeed.comm.comm import all_gather
from deepspeed.runtime.module import Module

TraceMode = Enum("TraceMode", "RECORD COMPLETE INVALID")


class PartitionedParameterCoordinator:
    """Records the order of modules in one pass, and gives it up when a later pass differs."""

    def __init__(self) -> None:
        self.__trace_mode = TraceMode.INVALID
        self.__submodule_order: list[Module] = []
        self.__step_id = 0

    def reset_step(self) -> None:
        self.__trace_mode = TraceMode.RECORD if self.__trace_mode is TraceMode.INVALID else TraceMode.COMPLETE
        self.__step_id = 0

    def fetch_sub_module(self, module: Module) -> None:
        if self.__trace_mode is TraceMode.RECORD:
            self.__submodule_order.append(module)
        elif self.__submodule_order[self.__step_id : self.__step_id + 1] != [module]:
            self.__trace_mode, self.__submodule_order = TraceMode.INVALID, []
        if module._parameters:
            all_gather(module.ds_id)
        self.__step_id += 1
