// Calls the probe through tvm-ffi's own headers, and holds dlbridge.h against them.
#include <dlbridge.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <iostream>

#define SAME_SIZE(ours, theirs) static_assert(sizeof(ours) == sizeof(theirs))
#define SAME_PLACE(ours, a, theirs, b) static_assert(offsetof(ours, a) == offsetof(theirs, b))
#define SAME_TYPE(ours, theirs) static_assert(int(DLBRIDGE_##ours) == int(kTVMFFI##theirs))

SAME_SIZE(dlbridge_value, TVMFFIAny);
SAME_SIZE(dlbridge_object, TVMFFIObject);
SAME_SIZE(dlbridge_tensor, DLTensor);
SAME_PLACE(dlbridge_tensor, ndim, DLTensor, ndim);
SAME_PLACE(dlbridge_tensor, dtype_code, DLTensor, dtype);
SAME_PLACE(dlbridge_tensor, strides, DLTensor, strides);
SAME_PLACE(dlbridge_error, backtrace, TVMFFIErrorCell, backtrace);
SAME_TYPE(BOOL, Bool);
SAME_TYPE(LENT_TENSOR, DLTensorPtr);
SAME_TYPE(LENT_STR, RawStr);
SAME_TYPE(SMALL_STR, SmallStr);
SAME_TYPE(SMALL_BYTES, SmallBytes);
SAME_TYPE(STR, Str);
SAME_TYPE(BYTES, Bytes);
SAME_TYPE(ERROR, Error);
SAME_TYPE(FUNCTION, Function);
SAME_TYPE(TENSOR, Tensor);
SAME_TYPE(ARRAY, Array);

int main(int, char **argv) {
  using namespace tvm::ffi;
  Module module = Module::LoadFromFile(argv[1]);
  auto get = [&](const char *name) { return module->GetFunction(name).value(); };

  float data[] = {1, 2, 3};
  int64_t length = 3;
  DLTensor x{data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &length, nullptr, 0};
  std::cout << get("sum_f32")(&x).cast<double>() << "\n";
  Function twice = Function::FromTyped([](int64_t n) { return 2 * n; });
  std::cout << get("apply_on_thread")(twice, 21).cast<int64_t>() << "\n";
  std::cout << module->GetFunctionDoc("panic").value() << "\n";
  try {
    get("fail")("KeyError", "a reason");
  } catch (const Error &error) {
    std::cout << error.kind() << ": " << error.message() << "\n";
  }
}
