// On CUDA a backward pass runs on the device's own thread, while its caller sleeps. So hooks have none of the caller's
// frames beneath them, and what C++ calls there, as DDP does for its buckets, has no frames at all.
#pragma once

namespace testbed {

class AutogradThread {
 public:
  pybind11::object call(const pybind11::object& function, const pybind11::args& arguments, const pybind11::kwargs& named) {
    if (is_this_thread_) return function(*arguments, **named);
    pybind11::object result;
    std::exception_ptr error;
    at::ThreadLocalState state;
    hand_over([&] {
      at::ThreadLocalStateGuard as_the_caller(state);
      pybind11::gil_scoped_acquire gil;
      try {
        result = function(*arguments, **named);
      } catch (...) {
        error = std::current_exception();
      }
    });
    if (error) std::rethrow_exception(error);
    return result;
  }

 private:
  void hand_over(std::function<void()> pass) {
    WithoutGil released;
    std::lock_guard one_at_a_time(turn_);
    if (!std::exchange(has_started_, true)) start_thread("pt_autograd_0", [this] { serve(); });
    std::unique_lock held(mutex_);
    pass_ = pass;
    changed_.notify_all();
    changed_.wait(held, [this] { return !pass_; });
  }

  void serve() {
    is_this_thread_ = true;
    pybind11::gil_scoped_acquire keeps_its_thread_state;
    pybind11::gil_scoped_release released;
    for (std::unique_lock held(mutex_);; changed_.notify_all()) {
      changed_.wait(held, [this] { return bool(pass_); });
      pass_();
      pass_ = nullptr;
    }
  }

  static inline thread_local bool is_this_thread_ = false;
  std::mutex turn_, mutex_;
  std::condition_variable changed_;
  std::function<void()> pass_;
  bool has_started_ = false;
};

inline AutogradThread* autograd_thread = new AutogradThread;

}  // namespace testbed
