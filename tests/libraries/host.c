/* Uses those parts of dlbridge.h that examples/kernel does not. */
#include <assert.h>
#include <dlbridge.h>
#include <dlfcn.h>
#include <stdio.h>

static void *library;

static void print(dlbridge_text text) { printf("%.*s\n", (int)text.size, text.data); }

/* The result, or none after printing the error. */
static dlbridge_value call(const char *symbol, const dlbridge_value *args, int count) {
  dlbridge_value result = {0};
  if (((dlbridge_function)dlsym(library, symbol))(NULL, args, count, &result) != 0) {
    dlbridge_object *raised = ((dlbridge_take_error_fn)dlsym(library, "dlbridge_take_error"))();
    const dlbridge_error *error = dlbridge_cell(raised);
    print(error->kind);
    print(error->message);
    ((dlbridge_release_fn)dlsym(library, "dlbridge_release"))(raised);
  }
  return result;
}

static int refuse(void *self, const dlbridge_value *args, int32_t count, dlbridge_value *result) {
  (void)self, (void)args, (void)count, (void)result;
  ((dlbridge_raise_fn)dlsym(library, "dlbridge_raise"))("KeyError", "from C");
  return -1;
}

int main(int argc, char **argv) {
  assert(argc == 2 && (library = dlopen(argv[1], RTLD_NOW)));
  dlbridge_release_fn release = dlsym(library, "dlbridge_release");

  const char *names[] = {"a", "a long name"};
  for (int i = 0; i < 2; i++) {
    dlbridge_value args[] = {{.type = DLBRIDGE_LENT_STR, .lent = names[i]},
                             {.type = DLBRIDGE_LENT_STR, .lent = "hi"}};
    dlbridge_value text = call("__tvm_ffi_greet", args, 2);
    print(dlbridge_text_of(&text));
    release(text.type >= DLBRIDGE_OBJECT ? text.object : NULL);
  }

  dlbridge_value amount = {.type = DLBRIDGE_INT, .integer = 21}, sum = {0};
  dlbridge_object *adder = call("__tvm_ffi_make_adder", &amount, 1).object;
  assert((*(const dlbridge_function *)dlbridge_cell(adder))(adder, &amount, 1, &sum) == 0);
  printf("%d\n", (int)sum.integer);
  release(adder);

  /* A callback is an object that is never freed: it has no deleter. */
  static struct {
    dlbridge_object header;
    dlbridge_function call;
    void *reserved;
  } callback = {{1ull << 32 | 1, DLBRIDGE_FUNCTION, 0, NULL}, refuse, NULL};
  dlbridge_value f = {.type = DLBRIDGE_FUNCTION, .object = &callback.header};
  call("__tvm_ffi_apply_on_thread", &f, 1);
  dlbridge_object *described = call("__tvm_ffi_describe_error", &f, 1).object;
  const dlbridge_array *parts = dlbridge_cell(described);
  assert(parts->size == 3);
  print(dlbridge_text_of(&parts->values[1]));
  release(described);

  call("__tvm_ffi_panic", NULL, 0);
}
