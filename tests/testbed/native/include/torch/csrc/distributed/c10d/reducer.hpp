// logger.hpp, the home of ProcessGroupStatus, barely uses DDP's reducer. The real header would bring in all of autograd.
#pragma once
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace c10d {
class Reducer {
 public:
  bool ddp_graph_static();
  long num_iterations_;
};
}
