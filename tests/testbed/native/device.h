// The device: a thread that works through streams of tasks while the host goes on.
#pragma once

namespace testbed {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// About as many launches as CUDA queues before the next one blocks.
constexpr uint64_t LAUNCH_QUEUE = 1024;

// Set where torch's operators are the test bed's own means, and no work of the job's.
inline thread_local bool is_inside = false;

struct Inside {
  bool before = std::exchange(is_inside, true);
  ~Inside() { is_inside = before; }
};

struct WithoutGil {
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() {
    if (state) PyEval_RestoreThread(state);
  }
};

// As CUDA waits: runnable all the time. It gives way to whoever else wants the core.
inline void spin_until(const std::function<bool()>& is_over) {
  if (is_over()) return;
  WithoutGil released;
  while (!is_over()) sched_yield();
}

inline void start_thread(const char* name, std::function<void()> body) {
  std::thread([=] {
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
}

// Read once: getenv can fail while another thread of the job sets a variable.
inline std::string folder() {
  static const std::string path = getenv("TESTBED");
  return path;
}

struct Task {
  std::function<bool()> advance;  // called again until it says that it has ended
  unsigned kernel_percent = 0, memory_percent = 0;
  uint64_t launch = 0;
};

struct Stream {
  std::deque<Task> tasks;
  std::atomic<uint64_t> queued = 0, ended = 0;
};

}  // namespace testbed

// The recorder's symbols are named after this class. at::cuda::CUDAEvent is another name for it.
namespace c10::cuda {
struct CUDAEvent {
  testbed::Stream* stream = nullptr;
  uint64_t position = 0;
  bool query() const { return !stream || stream->ended >= position; }
};
}  // namespace c10::cuda

namespace testbed {

using Event = c10::cuda::CUDAEvent;

class Device {
 public:
  // A thread may need the GIL while it has this lock, so none waits for the lock with the GIL.
  std::unique_lock<std::recursive_mutex> lock() {
    std::unique_lock held(mutex_, std::try_to_lock);
    if (!held) {
      WithoutGil released;
      held.lock();
    }
    return held;
  }

  void open(int card) {
    auto path = c10::str(folder(), "/dev/nvidia", card);
    int file = ::open(path.c_str(), O_RDWR | O_CREAT, 0666);
    size_t bytes = USERS_OF_A_CARD * sizeof(CardUser);
    TORCH_CHECK(file >= 0 && ftruncate(file, bytes) == 0, "cannot make ", path);
    auto users = static_cast<CardUser*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    for (user_ = users; !__sync_bool_compare_and_swap(&user_->pid, 0, getpid());)
      TORCH_CHECK(++user_ < users + USERS_OF_A_CARD, "too many processes have used ", path);
    start_thread("cuda-EvtHandlr", [this] { work(); });
  }

  Stream& new_stream() {
    auto held = lock();
    return streams_.emplace_back();
  }

  Event push(Stream& stream, Task task) {
    auto held = lock();
    task.launch = launches_;
    if (&stream == &compute && stream.tasks.empty()) oldest_launch_ = task.launch;
    stream.tasks.push_back(std::move(task));
    ++unfinished_;
    has_news_.notify_one();
    return {&stream, ++stream.queued};
  }

  void order_after(Stream& stream, Event event) {
    if (event.stream != &stream && !event.query()) push(stream, {[event] { return event.query(); }});
  }

  Event now() { return {&compute, compute.queued}; }
  bool is_idle() const { return unfinished_ == 0; }

  void make_room_for_a_launch() {
    spin_until([this] { return now().query() || launches_ - oldest_launch_ < LAUNCH_QUEUE; });
    ++launches_;
  }

  // A real device is fast, and goes on when its process is stopped. This one gets time for what can still end.
  void catch_up() const {
    for (auto end = Clock::now() + 2s; !is_idle() && Clock::now() < end;) std::this_thread::sleep_for(1ms);
  }

  // At exit, before torch's statics go.
  void stop() {
    catch_up();
    auto held = lock();
    is_stopped_ = true;
    if (user_) user_->kernel_percent = user_->memory_percent = 0;
  }

 private:
  void work() {
    is_inside = true;
    at::AutoDispatchBelowADInplaceOrView plain;
    auto last_change = Clock::now();
    for (std::unique_lock held(mutex_); !is_stopped_;) {
      if (advance_each_stream()) last_change = Clock::now();
      else if (is_idle()) has_news_.wait(held), last_change = Clock::now();
      // Peers are polled, and ever less often, so that this thread adds no load to a rank that is stuck.
      else has_news_.wait_for(held, std::clamp<Clock::duration>((Clock::now() - last_change) / 8, 100us, 25ms));
    }
  }

  bool advance_each_stream() {
    bool changed = false;
    unsigned kernel = 0, memory = 0;
    for (Stream& stream : streams_) {
      while (!stream.tasks.empty() && stream.tasks.front().advance()) {
        stream.tasks.pop_front();
        --unfinished_, ++stream.ended, changed = true;
      }
      if (stream.tasks.empty()) continue;
      kernel = std::max(kernel, stream.tasks.front().kernel_percent);
      memory = std::max(memory, stream.tasks.front().memory_percent);
    }
    if (!compute.tasks.empty()) oldest_launch_ = compute.tasks.front().launch;
    user_->kernel_percent = kernel, user_->memory_percent = memory;
    return changed;
  }

  std::recursive_mutex mutex_;
  std::condition_variable_any has_news_;
  std::list<Stream> streams_;
  std::atomic<uint64_t> unfinished_ = 0, launches_ = 0, oldest_launch_ = 0;
  CardUser* user_ = nullptr;
  bool is_stopped_ = false;

 public:
  Stream& compute = new_stream();
};

// Never freed, since its thread outlives the statics. A forked child gets a new one.
inline Device* device = new Device;

inline void occupy(double seconds, unsigned memory_percent) {
  device->make_room_for_a_launch();
  auto has_run = [seconds, began = std::optional<Clock::time_point>()]() mutable {
    if (!began) began = Clock::now();
    return std::chrono::duration<double>(Clock::now() - *began).count() >= seconds;
  };
  device->push(device->compute, {has_run, 100, memory_percent});
}

}  // namespace testbed
