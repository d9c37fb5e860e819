// Lets the host run ahead and still be right. An operator that touches an awaited result runs twice: at once on made-up
// data, which gives the host its shapes, and later on the device, in its turn. One that reads a value waits.
#pragma once

namespace testbed {

// Whether the Python code that reads a tensor would have it on the card. Set by library.cpp.
inline std::function<bool()> reads_from_the_card;

using OnTensor = std::function<void(const at::Tensor&)>;

inline void each_tensor(const c10::IValue& value, const OnTensor& visit) {
  if (value.isTensor() && Memory::is_plain(value.toTensor())) visit(value.toTensor());
  if (value.isList())
    for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
}

// An argument or a result, without the job's tensors.
struct Operand {
  c10::IValue constant;
  std::optional<View> view;
  c10::TypePtr item_type;
  std::vector<Operand> items;

  Operand(const c10::IValue& value, bool is_written) {
    if (value.isList()) {
      item_type = value.toList().elementType();
      for (const c10::IValue& item : value.toListRef()) items.emplace_back(item, is_written);
    } else if (!value.isTensor() || !Memory::is_plain(value.toTensor()) ||
               value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
      constant = value;
    } else {
      view = is_written ? memory->to_write(value.toTensor()) : memory->to_read(value.toTensor());
    }
  }

  void make_room() const {
    if (view) view->make_room();
    for (auto& item : items) item.make_room();
  }

  c10::IValue on_the_device() const {
    if (!item_type) return view ? view->tensor() : constant;
    c10::impl::GenericList list(item_type);
    for (auto& item : items) list.push_back(item.on_the_device());
    return list;
  }

  void take(const c10::IValue& result) const {
    if (view) view->tensor().copy_(result.toTensor());
    for (size_t at = 0; at < items.size(); at++) items[at].take(result.toListRef()[at]);
  }
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack)
      : op_(op), schema_(op.schema()), keys_(keys), stack_(stack),
        arguments_(stack.end() - schema_.arguments().size(), stack.end()) {}

  void run() {
    if (reads_a_value()) {
      if (touches_the_awaited() || (!device->now().query() && reads_from_the_card())) wait_for_the_stream();
      return run_on_the_host();
    }
    device->make_room_for_a_launch();
    auto held = device->lock();
    if (device->is_idle()) memory->settle();
    if (!touches_the_awaited()) return held.unlock(), run_on_the_host();
    auto operands = operands_for_the_device();
    held.unlock();
    size_t below = stack_.size() - arguments_.size();
    try {
      run_on_the_host();
    } catch (const std::exception&) {  // the made-up data may be to blame, as an index out of range
      operands.clear();
      wait_for_the_stream();
      stack_.resize(below);
      stack_.insert(stack_.end(), arguments_.begin(), arguments_.end());
      return run_on_the_host();
    }
    queue(std::move(operands));
  }

 private:
  void run_on_the_host() { op_.redispatchBoxed(keys_, &stack_); }

  bool touches_the_awaited() const {
    auto held = device->lock();
    bool found = false;
    for (auto& argument : arguments_) each_tensor(argument, [&](auto& tensor) { found |= memory->awaits(tensor); });
    return found;
  }

  bool reads_a_value() const {
    if (schema_.name() == "aten::index") {
      bool has_a_mask = false;
      each_tensor(arguments_[1], [&](auto& index) { has_a_mask |= index.scalar_type() == at::kBool; });
      return has_a_mask;
    }
    if (schema_.name() == "aten::copy_") {  // how DDP's C++ fetches its lists of integers, to read them unseen
      auto &to = arguments_[0].toTensor(), &from = arguments_[1].toTensor();
      auto held = device->lock();
      return (to.scalar_type() == at::kInt || to.scalar_type() == at::kLong) && to.dtype() == from.dtype() &&
          from.dim() == 1 && !arguments_[2].toBool() && memory->awaits(from);
    }
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  bool writes(size_t at) const {
    auto& argument = schema_.arguments()[at];
    // Batch norm's schema does not own up to it.
    return (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
  }

  std::vector<Operand> operands_for_the_device() const {
    for (size_t at = 0; at < arguments_.size(); at++)  // first, since another argument may share the storage
      if (writes(at)) each_tensor(arguments_[at], [](auto& tensor) { memory->to_write(tensor); });
    std::vector<Operand> operands;
    for (size_t at = 0; at < arguments_.size(); at++) {
      auto& value = arguments_[at];
      if (schema_.arguments()[at].name() != "generator") operands.emplace_back(value, writes(at));
      // Both runs draw the same numbers.
      else operands.emplace_back((value.isNone() ? at::detail::getDefaultCPUGenerator() : value.toGenerator()).clone(), false);
    }
    return operands;
  }

  bool is_new(const c10::IValue& result) const {
    bool has_tensors = false, is_a_view = false;
    each_tensor(result, [&](auto& made) {
      has_tensors = true;
      for (auto& argument : arguments_) each_tensor(argument, [&](auto& given) { is_a_view |= made.is_alias_of(given); });
    });
    return has_tensors && !is_a_view;
  }

  void queue(std::vector<Operand> operands) {
    auto held = device->lock();
    for (size_t at = 0; at < arguments_.size(); at++)  // the operator may have resized it
      if (schema_.arguments()[at].is_out()) operands[at] = Operand(arguments_[at], true);
    std::vector<Operand> results;
    for (auto result = stack_.end() - schema_.returns().size(); result != stack_.end(); ++result)
      results.emplace_back(is_new(*result) ? *result : c10::IValue(), true);
    auto run_on_the_device = [op = op_, operands = std::move(operands), results = std::move(results)] {
      c10::Stack stack;
      for (auto& operand : operands) operand.make_room();
      for (auto& operand : operands) stack.push_back(operand.on_the_device());
      op.callBoxed(&stack);
      for (size_t at = 0; at < results.size(); at++) results[at].take(stack[at]);
      return true;
    };
    device->push(device->compute, {std::move(run_on_the_device)});
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  c10::DispatchKeySet keys_;
  c10::Stack& stack_;
  c10::Stack arguments_;
};

inline void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  bool is_plain = is_inside || (device->is_idle() && memory->is_settled());
  Inside inside;
  if (is_plain) op.redispatchBoxed(keys, stack);
  else Call(op, keys, *stack).run();
}

// Views move no data. Factories and composites are seen in the operators that they call.
inline bool is_a_kernel(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  auto& name = op.schema().name();
  auto& results = op.schema().returns();
  bool is_a_view = op.hasTag(at::Tag::inplace_view) || name == "aten::set_" || name == "aten::_unsafe_view" ||
      (!results.empty() && results[0].alias_info() && !op.schema().is_mutable());
  bool is_a_factory = op.hasKernelForDispatchKey(Key::BackendSelect) || name.ends_with("_like") || name.starts_with("aten::new_");
  bool has_its_own = op.hasKernelForDispatchKey(Key::CPU) || op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
      op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional);
  // That one takes no generator, so a second run would draw other numbers. Its parts take one.
  return has_its_own && !is_a_view && !is_a_factory && name != "aten::native_dropout";
}

// Every thread passes BackendSelect, and does so beneath autograd and tensor subclasses.
inline void intercept_the_operators() {
  auto library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findSchema(name); op && name.name.starts_with("aten::") && is_a_kernel(*op))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

}  // namespace testbed
