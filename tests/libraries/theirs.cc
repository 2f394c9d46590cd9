// A library as its author would write it against tvm-ffi, knowing nothing of dlbridge.
#define TVM_FFI_DLL_EXPORT_INCLUDE_METADATA 1
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <exception>
#include <thread>

namespace {
using namespace tvm::ffi;

int64_t Add(int64_t a, int64_t b) { return a + b; }
void Fail() { TVM_FFI_THROW(IndexError) << "theirs"; }
void Increment(TensorView x) {
  for (int64_t i = 0; i < x.size(0); i++) static_cast<float *>(x.data_ptr())[i] += 1;
}
Tensor Iota(int64_t size, DLDevice device) {
  Tensor out = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, Shape{size}, {kDLFloat, 32, 1}, device);
  for (int64_t i = 0; i < size; i++) static_cast<float *>(out.data_ptr())[i] = i;
  return out;
}
Any Call(Function f) { return f(); }
Any CallWith(Function f, Any value) { return f(value); }
Any CallGlobal(String name) { return Function::GetGlobalRequired(name)(); }
Any CallOnThread(Function f) {
  Any result;
  std::exception_ptr failure;
  std::thread([&] {
    try {
      result = f();
    } catch (...) {
      failure = std::current_exception();
    }
  }).join();
  if (failure) std::rethrow_exception(failure);
  return result;
}
String Describe(Function f) {
  try {
    f();
  } catch (const Error &error) {
    return error.kind() + ": " + error.message();
  }
  return "";
}
}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, Add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC_DOC(add, "Adds two ints.");
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fail, Fail);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(increment, Increment);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(iota, Iota);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call, Call);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call_with, CallWith);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call_global, CallGlobal);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call_on_thread, CallOnThread);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe, Describe);
