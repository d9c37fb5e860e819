// NCCL's part: communicators, and kernels that trade messages with their peers through files.
#pragma once

namespace testbed {

// One collective or transfer. It ends when each peer has started the same one, and never if they differ.
struct Exchange {
  std::string kind;  // what the peers have to agree on
  std::map<int, View> gives, takes;  // by peer, this rank included
  std::optional<c10d::ReduceOp::RedOpType> reduction;  // of all that it takes, into one place
  double factor = 1;

  std::string channel;
  int rank = 0;
  std::set<int> awaited;

  void read_the_inputs() {
    for (auto& [peer, view] : gives) {
      at::Tensor data = (factor == 1 ? view.tensor() : view.tensor() * factor).contiguous();
      outgoing_[peer].assign(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
    }
    gives.clear();
  }

  bool advance() {
    if (!std::exchange(has_started_, true)) post();
    if (differs_) return false;
    std::erase_if(awaited, [this](int peer) { return receive(peer); });
    if (!awaited.empty()) return false;
    write_the_outputs();
    takes.clear();
    return true;
  }

 private:
  std::string file(int from, int to) const { return c10::str(folder(), "/messages/", channel, ".", from, ".", to); }

  void post() {
    for (int peer : awaited) {
      auto path = file(rank, peer), draft = path + ".draft";
      std::ofstream(draft, std::ios::binary) << kind << '\n' << outgoing_[peer];
      rename(draft.c_str(), path.c_str());
    }
    incoming_[rank] = std::move(outgoing_[rank]);
    outgoing_.clear();
  }

  bool receive(int peer) {
    std::ifstream message(file(peer, rank), std::ios::binary);
    if (!message) return false;
    std::string its_kind, &data = incoming_[peer];
    std::getline(message, its_kind);
    auto place = takes.find(peer);
    data.resize(place == takes.end() ? 0 : place->second.numel() * place->second.width());
    bool is_the_same = its_kind == kind && message.read(data.data(), data.size()) && message.peek() == EOF;
    unlink(file(peer, rank).c_str());
    differs_ |= !is_the_same;
    return is_the_same;
  }

  void write_the_outputs() {
    for (auto& [peer, view] : takes) {
      at::Tensor to = view.tensor(), data = at::from_blob(incoming_[peer].data(), view.sizes, at::TensorOptions(view.type));
      if (reduction && peer != takes.begin()->first) reduce(to, data);
      else to.copy_(data);
    }
    if (reduction == c10d::ReduceOp::AVG && !takes.empty()) {
      at::Tensor sum = takes.begin()->second.tensor();
      sum.copy_(sum / static_cast<int64_t>(takes.size()));
    }
  }

  void reduce(at::Tensor& to, const at::Tensor& data) const {
    if (reduction == c10d::ReduceOp::MIN) to.copy_(to.minimum(data));
    else if (reduction == c10d::ReduceOp::MAX) to.copy_(to.maximum(data));
    else if (reduction == c10d::ReduceOp::PRODUCT) to.mul_(data);
    else to.add_(data);
  }

  std::map<int, std::string> outgoing_, incoming_;
  bool has_started_ = false, differs_ = false;
};

class Communicator {
 public:
  Stream& stream = device->new_stream();

  // As in NCCL, the first member makes an id for the others, and the host stays here until all have come.
  Communicator(c10d::Store& store, const std::string& key, std::set<int> members, int rank) : peers_(members), rank_(rank) {
    if (rank == *members.begin()) store.set(key, c10::str(getpid(), "-", Clock::now().time_since_epoch().count()));
    id_ = store.get_to_str(key);
    peers_.erase(rank);
    Exchange meeting;
    address_to_all(meeting);
    spin_until([&] { return meeting.advance(); });
  }

  void address_to_all(Exchange& exchange) { address(exchange, "all", peers_); }

  void address_between(Exchange& exchange, int from, int to) {
    address(exchange, c10::str(from, "to", to), {from == rank_ ? to : from});
  }

 private:
  // Calls meet by their order alone.
  void address(Exchange& exchange, const std::string& way, std::set<int> peers) {
    exchange.channel = c10::str(id_, ".", way, ".", calls_[way]++);
    exchange.rank = rank_;
    exchange.awaited = peers;
  }

  std::string id_;
  std::set<int> peers_;
  int rank_;
  std::map<std::string, uint64_t> calls_;
};

// One kernel for them all, which starts when the compute stream has got as far as this launch.
inline Event launch(Stream& stream, std::list<Exchange> exchanges) {
  auto left = std::make_shared<std::list<Exchange>>(std::move(exchanges));
  auto read_the_inputs = [left] {
    for (auto& exchange : *left) exchange.read_the_inputs();
    return true;
  };
  auto trade = [left] {
    left->remove_if([](Exchange& exchange) { return exchange.advance(); });
    return left->empty();
  };
  auto held = device->lock();
  device->order_after(stream, device->push(device->compute, {read_the_inputs}));
  return device->push(stream, {trade, 100, 0});
}

}  // namespace testbed
