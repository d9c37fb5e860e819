// Who gives what to whom in each collective.
#pragma once

namespace testbed {

class Exchanges {
 public:
  using Tensor = at::Tensor;
  using Tensors = std::vector<Tensor>;
  using Views = std::vector<View>;

  Exchanges(int rank, int size) : rank_(rank), size_(size) {}

  Exchange all_reduce(const Tensor& tensor, const c10d::ReduceOp& op) {
    View place = memory->to_write(tensor);
    return reducing(op, of(kind("all_reduce", tensor), to_all(place), to_all(place)));
  }

  Exchange reduce(const Tensor& output, const Tensor& input, int root, const c10d::ReduceOp& op) {
    Exchange exchange = of(kind("reduce", input, root), {}, rank_ == root ? to_all(memory->to_write(output)) : Views());
    exchange.gives.emplace(root, memory->to_read(input));
    return reducing(op, exchange);
  }

  Exchange broadcast(const Tensor& output, const Tensor& input, int root) {
    Exchange exchange = of(kind("broadcast", input, root), rank_ == root ? to_all(memory->to_read(input)) : Views(), {});
    exchange.takes.emplace(root, memory->to_write(output));
    return exchange;
  }

  Exchange all_gather(const Views& outputs, const Tensor& input) {
    return of(kind("all_gather", input), to_all(memory->to_read(input)), outputs);
  }

  Exchange reduce_scatter(const Tensor& output, const Views& inputs, const c10d::ReduceOp& op) {
    return reducing(op, of(kind("reduce_scatter", output), inputs, to_all(memory->to_write(output))));
  }

  Exchange gather(const Tensors& outputs, const Tensor& input, int root) {
    Exchange exchange = of(kind("gather", input, root), {}, written(outputs));
    exchange.gives.emplace(root, memory->to_read(input));
    return exchange;
  }

  Exchange scatter(const Tensor& output, const Tensors& inputs, int root) {
    Exchange exchange = of(kind("scatter", output, root), read(inputs), {});
    exchange.takes.emplace(root, memory->to_write(output));
    return exchange;
  }

  Exchange all_to_all(const Views& outputs, const Views& inputs) {
    return of(c10::str("all_to_all ", inputs.at(0).type), inputs, outputs);
  }

  Exchange transfer(const Tensor& tensor, int peer, bool sends) {
    Exchange exchange = of(kind("transfer", tensor), {}, {});
    if (sends) exchange.gives.emplace(peer, memory->to_read(tensor));
    else exchange.takes.emplace(peer, memory->to_write(tensor));
    return exchange;
  }

  Views read(const Tensors& tensors) { return c10::fmap(tensors, [](auto& each) { return memory->to_read(each); }); }
  Views written(const Tensors& tensors) { return c10::fmap(tensors, [](auto& each) { return memory->to_write(each); }); }
  Views read(const Tensor& whole, at::IntArrayRef rows = {}) { return split(whole, memory->to_read(whole), rows); }
  Views written(const Tensor& whole, at::IntArrayRef rows = {}) { return split(whole, memory->to_write(whole), rows); }

 private:
  static std::string kind(const char* name, const Tensor& tensor, int root = 0) {
    return c10::str(name, " ", tensor.scalar_type(), " ", tensor.numel(), " ", root);
  }

  static Exchange of(std::string kind, const Views& gives, const Views& takes) {
    Exchange exchange;
    exchange.kind = kind;
    for (size_t peer = 0; peer < gives.size(); peer++) exchange.gives.emplace(peer, gives[peer]);
    for (size_t peer = 0; peer < takes.size(); peer++) exchange.takes.emplace(peer, takes[peer]);
    return exchange;
  }

  static Exchange reducing(const c10d::ReduceOp& op, Exchange exchange) {
    using Op = c10d::ReduceOp;
    TORCH_CHECK_VALUE(op.op_ != Op::BAND && op.op_ != Op::BOR && op.op_ != Op::BXOR, "NCCL has no bitwise reductions");
    exchange.reduction = op.op_;
    if (op.op_ == Op::PREMUL_SUM)
      exchange.factor = static_cast<c10d::PreMulSumSupplement*>(op.supplement_.get())->double_factor;
    return exchange;
  }

  Views to_all(const View& view) const { return Views(size_, view); }

  Views split(const Tensor& whole, const View& view, at::IntArrayRef rows) const {
    TORCH_CHECK_VALUE(whole.is_contiguous(), "Tensors must be contiguous");
    Views parts;
    for (int64_t peer = 0, first = 0; peer < size_; first += parts.back().numel(), peer++) {
      int64_t count = rows.empty() ? whole.numel() / size_ : rows.at(peer) * c10::multiply_integers(whole.sizes().slice(1));
      parts.push_back(view.slice(first, count));
    }
    return parts;
  }

  int rank_, size_;
};

}  // namespace testbed
