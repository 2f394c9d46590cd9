/* Calls a library built with dlbridge from C, with nothing but dlopen.
 *
 * The layouts are those of Apache TVM FFI's C ABI and of DLPack, under names of our own, so this
 * header can be included beside theirs. It needs C11 or C++11. */
#ifndef DLBRIDGE_H
#define DLBRIDGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLBRIDGE_ABI_VERSION 1

/* Types of values, each with the member of dlbridge_value that it uses. */
enum {
  DLBRIDGE_NONE = 0,
  DLBRIDGE_INT = 1,          /* integer */
  DLBRIDGE_BOOL = 2,         /* integer, 0 or 1 */
  DLBRIDGE_FLOAT = 3,        /* real */
  DLBRIDGE_LENT_TENSOR = 7,  /* lent: a dlbridge_tensor; only as an argument */
  DLBRIDGE_LENT_STR = 8,     /* lent: a C string in UTF-8; only as an argument */
  DLBRIDGE_SMALL_STR = 11,   /* small, of which small_size bytes are used */
  DLBRIDGE_SMALL_BYTES = 12, /* likewise */
  DLBRIDGE_OBJECT = 64,      /* object, for this and every higher type */
  DLBRIDGE_STR = 65,         /* its cell is a dlbridge_text */
  DLBRIDGE_BYTES = 66,       /* likewise */
  DLBRIDGE_ERROR = 67,       /* its cell is a dlbridge_error */
  DLBRIDGE_FUNCTION = 68,    /* its cell starts with a dlbridge_function */
  DLBRIDGE_TENSOR = 70,      /* its cell is a dlbridge_tensor */
  DLBRIDGE_ARRAY = 71        /* its cell is a dlbridge_array */
};

enum { DLBRIDGE_DEVICE_CPU = 1, DLBRIDGE_DEVICE_CUDA = 2 };
enum { DLBRIDGE_DTYPE_INT = 0, DLBRIDGE_DTYPE_UINT = 1, DLBRIDGE_DTYPE_FLOAT = 2 };

/* The header of a reference-counted object. Its cell follows. */
typedef struct {
  uint64_t counts;
  int32_t type;
  uint32_t padding;
  void (*deleter)(void *, int);
} dlbridge_object;

/* Bytes that the type does not use must be 0. */
typedef struct {
  int32_t type;
  uint32_t small_size;
  union {
    int64_t integer;
    double real;
    const void *lent;
    dlbridge_object *object;
    char small[8];
  };
} dlbridge_value;

/* DLPack's DLTensor. Strides count elements; null strides mean C order. */
typedef struct {
  void *data;
  int32_t device_type, device_index;
  int32_t ndim;
  uint8_t dtype_code, dtype_bits;
  uint16_t dtype_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dlbridge_tensor;

/* It need not end in a 0, so print it with "%.*s". */
typedef struct {
  const char *data;
  size_t size;
} dlbridge_text;

typedef struct {
  dlbridge_text kind, message, backtrace;
} dlbridge_error;

typedef struct {
  const dlbridge_value *values;
  int64_t size;
} dlbridge_array;

/* The symbol "__tvm_ffi_<name>", for which `self` is null, or the start of a function object's
 * cell, for which `self` is that object. `result` must be zeroed. It returns 0, or else -1 and
 * leaves an error to take on the same thread. */
typedef int (*dlbridge_function)(void *self, const dlbridge_value *args, int32_t count,
                                 dlbridge_value *result);

/* An async function fails here with a TypeError, since only dlbridge can await it. dlbridge calls it
 * through "__dlbridge_function_<name>", and gets its future as a function object named "<future>":
 *
 *   poll    call it with a waker, which is a function without parameters, and false. It returns the
 *           waker while it is pending, and calls that, on any thread, when it should be polled again.
 *   cancel  likewise with true. It returns None once no thread is running the future any more.
 *   drop    release it.
 *
 * A stream is a function object named "<stream>". Called with false, it returns the future of its next
 * item, which fails with StopAsyncIteration at the end. With true, it returns that of its closing. */

/* Every library has these four symbols, named as the types are less "_fn". */
typedef uint32_t (*dlbridge_abi_version_fn)(void);
/* The error of the call that has just failed. It is never null, and must be released. */
typedef dlbridge_object *(*dlbridge_take_error_fn)(void);
/* Sets the error of a callback written in C, which then returns -1. */
typedef void (*dlbridge_raise_fn)(const char *kind, const char *message);
/* Gives up an error, or the object of a result. Null is ignored. */
typedef void (*dlbridge_release_fn)(dlbridge_object *);

static inline const void *dlbridge_cell(const dlbridge_object *object) { return object + 1; }

/* The contents of a result that is a string or bytes, in either form. */
static inline dlbridge_text dlbridge_text_of(const dlbridge_value *value) {
  dlbridge_text text = {value->small, value->small_size};
  return value->type < DLBRIDGE_OBJECT ? text : *(const dlbridge_text *)dlbridge_cell(value->object);
}

#ifdef __cplusplus
}
#endif
#endif
