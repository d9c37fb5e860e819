// What torch keeps beside NCCL: a group's status, its watchdog, and the Flight Recorder's dumps.
#pragma once

namespace c10d {
// Only asked for with start events, which take TORCH_NCCL_ENABLE_TIMING.
template <>
float getDurationFromEvent<testbed::Event>(testbed::Event&, testbed::Event&) { return 0; }
}  // namespace c10d

namespace testbed {

using Recorder = c10d::FlightRecorder<Event>;

inline int global_rank = -1;

inline void log_an_error(const std::string& text) {
  char when[32];
  time_t now = time(nullptr);
  strftime(when, sizeof when, "%m%d %H:%M:%S", localtime(&now));
  fputs(c10::str("[rank", global_rank, "]:[E", when, ".000000000 ProcessGroupNCCL.cpp:1] ", text, "\n").c_str(), stderr);
}

inline std::string timeout_signal() { return folder() + "/messages/exception_dump"; }

// Dumps the recorder when the pipe is written to, and when any rank has timed out.
inline void monitor() {
  auto dump = [] { c10d::DebugInfoWriter::getWriter(global_rank).write(Recorder::get()->dump({}, true, true, false)); };
  int pipe = -1;
  if (auto stem = c10d::getCvarString({"TORCH_NCCL_DEBUG_INFO_PIPE_FILE"}, ""); !stem.empty()) {
    auto path = c10::str(stem, global_rank, ".pipe");
    unlink(path.c_str());
    mkfifo(path.c_str(), 0666);
    pipe = open(path.c_str(), O_RDONLY | O_NONBLOCK);
  }
  // torch would also dump into the home folder, where a test must leave nothing.
  bool dumps_on_timeout = c10d::getCvarBool({"TORCH_NCCL_DUMP_ON_TIMEOUT"}, true) &&
      !c10d::getCvarString({"TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"}, "").empty();
  for (char request[128];; std::this_thread::sleep_for(1s)) {
    if (dumps_on_timeout && access(timeout_signal().c_str(), F_OK) == 0) return dump();
    if (pipe >= 0 && read(pipe, request, sizeof request) > 0) dump();
  }
}

struct Watched {
  c10d::OpType type;
  uint64_t sequence;
  size_t numel_in, numel_out;
  std::chrono::milliseconds timeout;
  std::shared_ptr<Event> end;  // the recorder borrows it
  Recorder::TraceIdentifier entry;
  Clock::time_point since = Clock::now();
};

class Watchdog {
 public:
  std::atomic<bool> is_dismissed = false;

  Watchdog(std::shared_ptr<c10d::ProcessGroupStatus> status, int rank) : status_(status), rank_(rank) {}

  void enqueue(Watched work, const std::string& group) {
    std::lock_guard held(mutex_);
    group_ = group;
    status_->lastEnqueuedSeq = work.sequence;
    status_->lastEnqueuedWorkName = c10d::opTypeToString(work.type);
    status_->lastEnqueuedNumelIn = work.numel_in;
    status_->lastEnqueuedNumelOut = work.numel_out;
    open_.push_back(std::move(work));
  }

  bool all_have_ended() {
    std::lock_guard held(mutex_);
    return std::all_of(open_.begin(), open_.end(), [](auto& work) { return work.end->query(); });
  }

  void run() {
    while (true) {
      std::this_thread::sleep_for(100ms);
      std::lock_guard held(mutex_);
      open_.remove_if([this](Watched& work) { return retire_if_ended(work); });
      if (is_dismissed && open_.empty()) return;
      for (auto& work : open_)
        if (!is_dismissed && Clock::now() - work.since >= work.timeout) end_the_process(work);
    }
  }

 private:
  bool retire_if_ended(const Watched& work) {
    if (!work.end->query()) return false;
    status_->lastCompletedSeq = work.sequence;
    status_->lastCompletedWorkName = c10d::opTypeToString(work.type);
    status_->lastCompletedNumelIn = work.numel_in;
    status_->lastCompletedNumelOut = work.numel_out;
    Recorder::get()->retire_id(work.entry.id, work.entry.reset_epoch, true);
    return true;
  }

  // The wording is torch's, since hangdoc reads it.
  [[noreturn]] void end_the_process(const Watched& work) {
    auto rank = c10::str("[Rank ", rank_, "] ");
    auto error = c10::str(
        rank, "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=", work.sequence,
        ", OpType=", c10d::opTypeToString(work.type), ", NumelIn=", work.numel_in, ", NumelOut=", work.numel_out,
        ", Timeout(ms)=", work.timeout.count(), ") ran for ", (Clock::now() - work.since) / 1ms,
        " milliseconds before timing out.");
    log_an_error(error);
    log_an_error(c10::str(
        group_, " failure detected by watchdog at work sequence id: ", work.sequence,
        " PG status: last enqueued work: ", status_->lastEnqueuedSeq, ", last completed work: ", status_->lastCompletedSeq));
    std::ofstream{timeout_signal()};
    std::this_thread::sleep_for(4ms * c10d::getCvarInt({"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"}, 15000));
    log_an_error(rank + "To avoid data inconsistency, we are taking the entire process down.");
    log_an_error(group_ + "Process group watchdog thread terminated with exception: " + error);
    std::abort();
  }

  std::shared_ptr<c10d::ProcessGroupStatus> status_;
  int rank_;
  std::string group_;
  std::mutex mutex_;
  std::list<Watched> open_;
};

}  // namespace testbed
