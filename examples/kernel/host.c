/* Calls the library from C, with nothing but dlopen. */
#include <dlbridge.h>
#include <dlfcn.h>
#include <stdio.h>

static dlbridge_tensor vector(float *data, int64_t *length) {
  return (dlbridge_tensor){.data = data,
                           .device_type = DLBRIDGE_DEVICE_CPU,
                           .ndim = 1,
                           .dtype_code = DLBRIDGE_DTYPE_FLOAT,
                           .dtype_bits = 32,
                           .dtype_lanes = 1,
                           .shape = length};
}

int main(int argc, char **argv) {
  void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (!library) {
    fprintf(stderr, "%s\n", argc == 2 ? dlerror() : "name the library");
    return 1;
  }
  dlbridge_abi_version_fn version = dlsym(library, "dlbridge_abi_version");
  dlbridge_take_error_fn take_error = dlsym(library, "dlbridge_take_error");
  dlbridge_release_fn release = dlsym(library, "dlbridge_release");
  dlbridge_function rms_norm = dlsym(library, "__tvm_ffi_rms_norm");
  if (!version || version() != DLBRIDGE_ABI_VERSION || !rms_norm) {
    fprintf(stderr, "%s is not the kernel library\n", argv[1]);
    return 1;
  }

  float x[] = {1, 7}, out[2] = {0};
  int64_t lengths[] = {2, 2};
  dlbridge_tensor tensors[] = {vector(x, &lengths[0]), vector(out, &lengths[1])};
  dlbridge_value args[] = {{.type = DLBRIDGE_LENT_TENSOR, .lent = &tensors[0]},
                           {.type = DLBRIDGE_LENT_TENSOR, .lent = &tensors[1]}};
  for (; lengths[1] > 0; lengths[1]--) { /* the second time, out is too short */
    dlbridge_value result = {0};
    if (rms_norm(NULL, args, 2, &result) == 0) {
      printf("C: %.2f [%.2f, %.2f]\n", result.real, out[0], out[1]);
      continue;
    }
    dlbridge_object *raised = take_error();
    const dlbridge_error *error = dlbridge_cell(raised);
    printf("C: %.*s: %.*s\n", (int)error->kind.size, error->kind.data, (int)error->message.size,
           error->message.data);
    release(raised);
  }
  return 0;
}
