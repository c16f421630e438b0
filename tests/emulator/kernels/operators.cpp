// Stands in for torch's CUDA kernels. An operator's results are shaped by its meta kernel, and come
// from the real caching allocator. Its CPU kernel fills them later, on the stream's thread. Like a
// real kernel it holds addresses and not tensors, so a missing wait or an early free spoils
// numbers.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <map>
#include <sstream>

#include "cuda/devices.h"
#include "cuda/streams.h"
#include "support.h"

using namespace emulator;

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using TensorMap = std::function<Tensor(const Tensor&)>;

// While one lives, this thread's operators run below autograd, autocast and every Python mode.
struct BelowAutograd {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  c10::AutoGradMode gradients{false};
};

// Arguments and results.

IValue map_tensors(const IValue& value, const TensorMap& map) {
  if (value.isTensor() && value.toTensor().defined()) {
    return map(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& element : value.toListRef()) {
    list.push_back(map_tensors(element, map));
  }
  return list;
}

// The same values for another device: its tensors are mapped, and it is named in place of any
// other.
Stack for_device(const Stack& values, c10::Device device, const TensorMap& map) {
  Stack result;
  for (const IValue& value : values) {
    result.push_back(value.isDevice() ? IValue(device) : map_tensors(value, map));
  }
  return result;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

Tensor empty_like_on(c10::Device device, const Tensor& tensor) {
  auto options = at::TensorOptions(tensor.dtype()).device(device);
  return at::empty_strided(tensor.sizes(), tensor.strides(), options);
}

// What a kernel is given: the address of a device's tensor, which does not keep its memory alive,
// or the value of a host's.
Tensor kernel_view(const Tensor& tensor) {
  if (tensor.is_cuda()) {
    void* address = tensor.numel() > 0 ? tensor.data_ptr() : nullptr;
    auto options = at::TensorOptions(tensor.dtype());
    return at::from_blob(address, tensor.sizes(), tensor.strides(), options);
  }
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);  // it decides the result's type
  }
  return copy;
}

// The device of the first argument that has one.
c10::Device device_of(const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index()) {
      return argument.toDevice();
    }
    for (const Tensor& tensor : tensors_in(argument)) {
      if (tensor.is_cuda()) {
        return tensor.device();
      }
    }
  }
  return c10::Device(c10::kCUDA, current_device());
}

// A random kernel advances the device's generator at its launch, and its numbers follow from that
// generator's seed and offset. So saving and restoring the state works as on CUDA.
at::Generator draw_generator(const IValue& given, c10::Device device) {
  constexpr uint64_t kOffsetStep = 4;  // the least by which Philox advances
  constexpr uint64_t kLargePrime = 1000003;
  at::Generator generator = given.isNone()
                                ? at::cuda::detail::getDefaultCUDAGenerator(device.index())
                                : given.toGenerator();
  auto [seed, offset] = generator.get<at::CUDAGeneratorImpl>()->philox_engine_inputs(kOffsetStep);
  return at::detail::createCPUGenerator(seed * kLargePrime + offset);
}

Stack kernel_arguments(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  Stack result = for_device(arguments, c10::kCPU, kernel_view);
  if (auto index = op.schema().argumentIndexWithName("generator")) {
    result[*index] = draw_generator(arguments[*index], device);
  }
  return result;
}

// The shapes of results.

// Everything about a call that the shapes of its results can depend on.
std::string signature_of(const OperatorHandle& op, const Stack& arguments) {
  std::ostringstream signature;
  signature << op.operator_name();
  for (const IValue& argument : arguments) {
    std::vector<Tensor> tensors = tensors_in(argument);
    for (const Tensor& tensor : tensors) {
      signature << tensor.dtype() << tensor.is_cuda() << tensor.sizes() << tensor.strides();
    }
    if (tensors.empty() && !argument.isTensor() && !argument.isGenerator()) {
      signature << argument;
    }
    signature << ',';
  }
  return signature.str();
}

// Meta kernels are slow, since many are written in Python, so their answers are kept.
Stack run_meta_kernel(const OperatorHandle& op, const Stack& arguments) {
  static thread_local auto& answers = *new std::map<std::string, Stack>;
  std::string signature = signature_of(op, arguments);
  if (auto known = answers.find(signature); known != answers.end()) {
    return known->second;
  }
  Stack stack = for_device(arguments, c10::kMeta, [](const Tensor& tensor) {
    return tensor.is_cuda() ? empty_like_on(c10::kMeta, tensor) : tensor;
  });
  for (IValue& value : stack) {
    if (value.isGenerator()) {
      value = IValue();
    }
  }
  op.callBoxed(&stack);
  answers[signature] = stack;
  return stack;
}

// Values that are shaped as the results will be.
Stack shapes_of_results(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  try {
    return run_meta_kernel(op, arguments);
  } catch (const std::exception&) {
    // The shapes depend on the data, as those of nonzero() do. CUDA's host waits for them too.
    c10::cuda::getCurrentCUDAStream().synchronize();
    Stack stack = kernel_arguments(op, arguments, device);
    op.callBoxed(&stack);
    return stack;
  }
}

// Launching.

// As on CUDA, a kernel that fails does so after its launch has returned, and ends the process.
void launch(c10::Device device, const std::string& name, Task kernel) {
  c10::cuda::CUDAGuard device_guard(device);  // the default stream's handle names no device
  double duration_s = setting("EMULATED_KERNEL_S", 0);
  submit(c10::cuda::getCurrentCUDAStream().stream(), [=] {
    BelowAutograd guard;
    sleep_s(duration_s);
    try {
      kernel();
    } catch (const std::exception& error) {
      die("device-side failure in %s: %.400s", name.c_str(), error.what());
    }
  });
}

void copy_results(const Stack& destinations, const Stack& results) {
  for (size_t index = 0; index < destinations.size(); index++) {
    std::vector<Tensor> to = tensors_in(destinations[index]);
    std::vector<Tensor> from = tensors_in(results[index]);
    for (size_t element = 0; element < std::min(to.size(), from.size()); element++) {
      if (to[element].numel() > 0 && from[element].numel() > 0) {
        to[element].copy_(from[element]);
      }
    }
  }
}

// Queues the CPU kernel. What it returns is copied to `destinations`, if there are any.
void launch_cpu_kernel(const OperatorHandle& op, const Stack& arguments, c10::Device device,
                       const Stack& destinations) {
  Stack inputs = kernel_arguments(op, arguments, device);
  Stack outputs = for_device(destinations, c10::kCPU, kernel_view);
  launch(device, op.schema().name(), [=] {
    Stack stack = inputs;  // a graph may run this task many times
    op.callBoxed(&stack);
    copy_results(outputs, stack);
  });
}

// An operator that returns new tensors, such as add.
Stack call_functional(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  Stack shapes = shapes_of_results(op, arguments, device);
  Stack results =
      for_device(shapes, device, [&](const Tensor& shape) { return empty_like_on(device, shape); });
  launch_cpu_kernel(op, arguments, device, results);
  return results;
}

// An operator that writes to its arguments, such as add_ or add.out.
Stack call_mutating(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  Stack results;
  bool has_out_arguments = false;
  for (size_t index = 0; index < arguments.size(); index++) {
    const c10::Argument& declared = schema.arguments()[index];
    if (declared.alias_info() && declared.alias_info()->isWrite()) {
      results.push_back(arguments[index]);
    }
    if (declared.is_out()) {
      has_out_arguments = true;
    }
  }
  results.resize(schema.returns().size());

  if (has_out_arguments) {
    Stack shapes = shapes_of_results(op, arguments, device);
    for (size_t index = 0; index < results.size(); index++) {
      const Tensor& out = results[index].toTensor();
      at::IntArrayRef sizes = shapes[index].toTensor().sizes();
      if (out.sizes() != sizes) {
        out.resize_(sizes);
      }
    }
  }
  launch_cpu_kernel(op, arguments, device, {});
  return results;
}

void call_operator(const OperatorHandle& op, Stack* stack) {
  BelowAutograd guard;
  const c10::FunctionSchema& schema = op.schema();
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  c10::Device device = device_of(arguments);
  c10::cuda::CUDAGuard device_guard(device);
  bool is_mutating = schema.returns().empty() || schema.returns().front().alias_info();
  Stack results =
      is_mutating ? call_mutating(op, arguments, device) : call_functional(op, arguments, device);
  stack->insert(stack->end(), results.begin(), results.end());
}

// Makes one device's current stream wait for what is queued on another's.
void wait_for_device(c10::Device waiting, c10::Device awaited) {
  if (waiting != awaited) {
    c10::Event event(c10::kCUDA);
    event.record(c10::cuda::getCurrentCUDAStream(awaited.index()));
    event.block(c10::cuda::getCurrentCUDAStream(waiting.index()));
  }
}

// A copy between devices runs on the source's stream, and is ordered on the destination's too.
// Copies to and from the host take torch's own way, which knows pinned memory and when to wait.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.is_cuda() || !from.is_cuda()) {
    Tensor source = from.dtype() == to.dtype() ? from : from.to(to.dtype());
    return at::native::copy_(to, source, non_blocking);
  }
  BelowAutograd guard;
  Tensor destination = kernel_view(to);
  Tensor source = kernel_view(from);
  wait_for_device(from.device(), to.device());
  launch(from.device(), "copy_", [=] { destination.copy_(source); });
  wait_for_device(to.device(), from.device());
  return to;
}

// Never destroyed, since that would bring the real kernels back while streams still run.
torch::Library& library() {
  static auto* instance =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  return *instance;
}

}  // namespace

// Replaces the CUDA kernel of one operator, which is named like "add.Tensor".
extern "C" void emulated_gpu_replace_kernel(const char* name) {
  if (std::string_view(name) == "copy_") {
    library().impl(name, &copy);
  } else {
    library().impl(name, torch::CppFunction::makeFromBoxedFunction<&call_operator>());
  }
}
