/* A kernel library that allocates its result, as FlashInfer's and CuTe DSL's may. */
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

/* empty_on(device, *tensors) gives four new floats on that device. */
int __tvm_ffi_empty_on(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
    int64_t size = 4;
    DLTensor prototype = {NULL, args[0].v_device, 1, {kDLFloat, 32, 1}, &size, NULL, 0};
    int failure = TVMFFIEnvTensorAlloc(&prototype, (TVMFFIObjectHandle *)&result->v_obj);
    if (!failure) result->type_index = kTVMFFITensor;
    return failure;
}
