// The device's memory. A storage that awaits a result has a twin there, and holds made-up data until it is settled.
#pragma once

namespace testbed {

using Bytes = std::shared_ptr<std::string>;

// A tensor's place in the device's memory. It keeps none of the job's objects alive.
struct View {
  Bytes bytes;
  at::ScalarType type;
  std::vector<int64_t> sizes, strides;
  int64_t offset;

  View(Bytes bytes, const at::Tensor& like, int64_t offset)
      : bytes(bytes), type(like.scalar_type()), sizes(like.sizes().vec()), strides(like.strides().vec()), offset(offset) {}

  int64_t numel() const { return c10::multiply_integers(sizes); }
  size_t width() const { return c10::elementSize(type); }
  size_t end() const { return at::detail::computeStorageNbytes(sizes, strides, width(), offset); }

  // Of a contiguous one.
  View slice(int64_t first, int64_t count) const {
    View part = *this;
    part.sizes = {count}, part.strides = {1}, part.offset += first;
    return part;
  }

  // The host resizes storages unseen, as FSDP does. This moves the bytes, so it comes before any tensor() on them.
  void make_room() const {
    if (bytes->size() < end()) bytes->resize(end());
  }

  at::Tensor tensor() const {
    make_room();
    return at::from_blob(bytes->data() + offset * width(), sizes, strides, at::TensorOptions(type));
  }
};

// Its callers hold the device's lock.
class Memory {
 public:
  static bool is_plain(const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_cpu() && tensor.has_storage() && !tensor.is_nested();
  }

  bool is_settled() const { return count_ == 0; }
  bool awaits(const at::Tensor& tensor) const { return is_plain(tensor) && twins_.count(key(tensor)); }

  // What awaits nothing is copied, since the host may change it before the device gets there.
  View to_read(const at::Tensor& tensor) {
    if (awaits(tensor)) return to_write(tensor);
    View view(std::make_shared<std::string>(), tensor, 0);
    if (view.numel()) view.bytes->assign(static_cast<const char*>(tensor.const_data_ptr()), view.end());
    return view;
  }

  View to_write(const at::Tensor& tensor) {
    auto found = twins_.find(key(tensor));
    if (found == twins_.end()) {
      const c10::Storage& storage = tensor.storage();
      auto bytes = std::make_shared<std::string>();
      if (storage.data()) bytes->assign(static_cast<const char*>(storage.data()), storage.nbytes());
      found = twins_.emplace(key(tensor), Twin{storage.getWeakStorageImpl(), bytes}).first;
      if (++count_ > next_sweep_) forget_the_freed();
    }
    return View(found->second.bytes, tensor, tensor.storage_offset());
  }

  // Gives the host what the device has. A twin stays while a task still refers to it.
  void settle() {
    for (auto twin = twins_.begin(); twin != twins_.end();) {
      auto& [storage, bytes] = twin->second;
      if (auto alive = storage.lock(); alive && alive->data())
        memcpy(alive->mutable_data(), bytes->data(), std::min(bytes->size(), alive->nbytes()));
      twin = bytes.use_count() == 1 ? twins_.erase(twin) : std::next(twin);
    }
    count_ = twins_.size();
  }

 private:
  struct Twin {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // also keeps its address from being used again
    Bytes bytes;
  };

  static const void* key(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

  void forget_the_freed() {
    std::erase_if(twins_, [](auto& twin) { return twin.second.storage.expired(); });
    count_ = twins_.size();
    next_sweep_ = 2 * count_ + 256;
  }

  std::map<const void*, Twin> twins_;
  std::atomic<size_t> count_ = 0;
  size_t next_sweep_ = 256;
};

inline Memory* memory = new Memory;

inline void settle() {
  auto held = device->lock();
  memory->settle();
}

inline void wait_for_the_stream() {
  spin_until([event = device->now()] { return event.query(); });
  settle();
}

inline void wait_for_the_device() {
  spin_until([] { return device->is_idle(); });
  settle();
}

}  // namespace testbed
