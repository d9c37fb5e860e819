// The test bed's libtorch_cuda.so, as a Python module. Whatever waits is in here, so that it puts no frame on a stack.
#include "dependencies.h"

#include "card.h"
#include "device.h"
#include "memory.h"
#include "operators.h"
#include "exchange.h"
#include "exchanges.h"
#include "watchdog.h"
#include "process_group.h"
#include "autograd_thread.h"

namespace py = pybind11;
using namespace testbed;
using Group = c10d::ProcessGroupNCCL;

static void switch_on(int card, py::handle is_on_the_card) {
  device->open(card);
  reads_from_the_card = [ask = is_on_the_card.inc_ref()] {
    py::gil_scoped_acquire gil;
    return ask().cast<bool>();
  };
  intercept_the_operators();
  pthread_atfork(nullptr, nullptr, [] { device = new Device, memory = new Memory, autograd_thread = new AutogradThread; });
  std::atexit([] { device->stop(); });
}

static py::object waiting_first(py::object method, py::object waits) {
  py::cpp_function call([=](py::args arguments, py::kwargs named) {
    if (!(device->is_idle() && memory->is_settled()) && waits(*arguments, **named).cast<bool>()) wait_for_the_stream();
    return method(*arguments, **named);
  });
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(call.ptr()));
}

static py::object catching_up_first(py::object function) {
  return py::cpp_function([=](py::args arguments) {
    device->catch_up();
    return function(*arguments);
  });
}

PYBIND11_MODULE(libtorch_cuda, module) {
  module.def("switch_on", switch_on);
  module.def("waiting_first", waiting_first);
  module.def("catching_up_first", catching_up_first);
  module.def("wait_for_the_stream", wait_for_the_stream);
  module.def("wait_for_the_device", wait_for_the_device);
  module.def("occupy", occupy);
  module.def("sleep", [](double cycles_a_second, double cycles) { occupy(cycles / cycles_a_second, 0); });
  module.def("position", [] { return device->now().position; });
  module.def("has_reached", [](uint64_t position) { return device->compute.ended >= position; });
  module.def("wait_for", [](uint64_t position) { spin_until([=] { return device->compute.ended >= position; }); });
  module.def("awaits", [](const at::Tensor& tensor) {
    auto held = device->lock();
    return memory->awaits(tensor);
  });
  module.def("on_the_autograd_thread", [](py::object function, py::args arguments, py::kwargs named) {
    return autograd_thread->call(function, arguments, named);
  });
  module.def("dump", [](bool entries, bool stacks, bool only_active) {
    return py::bytes(Recorder::get()->dump({}, entries, stacks, only_active));
  }, py::arg("includeCollectives") = true, py::arg("includeStackTraces") = true, py::arg("onlyActive") = false);

  py::class_<Group, c10d::Backend, c10::intrusive_ptr<Group>> group(module, "ProcessGroupNCCL");
  py::class_<Group::Options, c10d::Backend::Options, c10::intrusive_ptr<Group::Options>>(group, "Options")
      .def(py::init<>())
      .def_readwrite("is_high_priority_stream", &Group::Options::is_high_priority_stream);
  group.def(py::init<c10::intrusive_ptr<c10d::Store>, int, int, c10::intrusive_ptr<Group::Options>>())
      .def_property_readonly("options", &Group::options)
      .def("_set_default_timeout", &Group::setTimeout);
}
