/* The floor: each row written directly against the C API, for one known type. */
#include "floor.h"

FN(nop) { Py_RETURN_NONE; }

static inline long as_long(PyObject *o) {
  return PyLong_CheckExact(o) && PyUnstable_Long_IsCompact((PyLongObject *)o)
             ? PyUnstable_Long_CompactValue((PyLongObject *)o)
             : PyLong_AsLong(o);
}
FN(add) {
  ARITY(2);
  long a = as_long(args[0]), b = as_long(args[1]);
  if ((a == -1 || b == -1) && PyErr_Occurred()) return NULL;
  return PyLong_FromLong(a + b);
}

FN(str_arg) {
  ARITY(1);
  Py_ssize_t n;
  const char *s = PyUnicode_AsUTF8AndSize(args[0], &n);
  return s ? PyLong_FromLong(n + s[0]) : NULL;
}

/* Like the peers, converts the list to a native vector before summing it. */
FN(int_list) {
  ARITY(1);
  if (!PyList_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected a list");
  Py_ssize_t n = PyList_GET_SIZE(args[0]);
  long *v = malloc(n * sizeof *v + 1), sum = 0;
  if (!v) return PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < n; i++) {
    PyObject *o = PyList_GET_ITEM(args[0], i);
    if (!PyLong_CheckExact(o) || !PyUnstable_Long_IsCompact((PyLongObject *)o)) {
      free(v);
      return PyErr_Format(PyExc_TypeError, "expected small ints");
    }
    v[i] = PyUnstable_Long_CompactValue((PyLongObject *)o);
  }
  for (Py_ssize_t i = 0; i < n; i++) sum += v[i];
  free(v);
  return PyLong_FromLong(sum);
}

FN(error) {
  PyErr_SetString(PyExc_ValueError, "boom");
  return NULL;
}

#define IN3(name, read)             \
  FN(name) {                        \
    ARITY(3);                       \
    long sum = 0;                   \
    for (int i = 0; i < 3; i++) {   \
      long r = read(args[i]);       \
      if (r < 0) return NULL;       \
      sum += r;                     \
    }                               \
    return PyLong_FromLong(sum);    \
  }
IN3(in_numpy, read_numpy)
IN3(in_torch, read_torch)
IN3(in_jax, read_buffer)
IN3(in_own, read_own)

FN(new_numpy) {
  PyObject *a = numpy_array(NULL);
  for (int i = 0; a && i < 4; i++) ((float *)PyArray_DATA((PyArrayObject *)a))[i] = i;
  return a;
}
FN(new_numpy__native_memory) { return to_numpy(native_new(0)); }
FN(new_torch) { return to_torch(native_new(0)); }
FN(new_torch__torch_allocator) { return torch_allocated(); }
FN(new_own) { return to_own(native_new(0)); }

/* name(f, n): runs the body n times and returns `sum`. */
#define LOOP(name, ...)                           \
  FN(name) {                                      \
    ARITY(2);                                     \
    PyObject *f = args[0];                        \
    long n = PyLong_AsLong(args[1]), sum = 0;     \
    for (long i = 0; i < n; i++) { __VA_ARGS__ }  \
    return PyLong_FromLong(sum);                  \
  }
#define DELIVER(to)                                                                     \
  PyObject *v[] = {NULL, to(retain(held[0])), to(retain(held[1])), to(retain(held[2]))}; \
  if (call_and_drop(f, v + 1, 3)) return NULL;
#define CONSUME(read)                                \
  PyObject *r = PyObject_Vectorcall(f, NULL, 0, NULL); \
  long x = r ? read(r) : -1;                         \
  Py_XDECREF(r);                                     \
  if (x < 0) return NULL;                            \
  sum += x;

LOOP(cb_nop, PyObject *v[1]; if (call_and_drop(f, v + 1, 0)) return NULL;)
LOOP(cb_ints, if (call_ints(f, i)) return NULL;)
LOOP(cb_numpy, DELIVER(to_numpy))
/* One owner object for all arrays, as the nanobind, pybind11 and PyO3 columns have it. */
static inline PyObject *shared_owner_view(Native *t) {
  PyObject *a = numpy_array(t->data);
  if (a && PyArray_SetBaseObject((PyArrayObject *)a, Py_NewRef(&OwnType))) Py_CLEAR(a);
  return a;
}
LOOP(cb_numpy__shared_owner,
     PyObject *v[] = {NULL, shared_owner_view(held[0]), shared_owner_view(held[1]),
                      shared_owner_view(held[2])};
     if (call_and_drop(f, v + 1, 3)) return NULL;)
LOOP(cb_torch, DELIVER(to_torch))
LOOP(cb_own, DELIVER(to_own))
LOOP(cb_ret_numpy, CONSUME(read_numpy))
LOOP(cb_ret_torch, CONSUME(read_torch))
LOOP(cb_raise, PyObject *v[1]; if (call_and_drop(f, v + 1, 0)) {
  sum += PyErr_ExceptionMatches(PyExc_ValueError);
  PyErr_Clear();
})

/* One thread state for the thread's life; the GIL is still taken and dropped per call. */
static void *thread_body(void *p) {
  Job *job = p;
  PyGILState_STATE outer = PyGILState_Ensure();
  PyThreadState *ts = PyEval_SaveThread();
  for (long i = 0; i < job->n; i++) {
    PyEval_RestoreThread(ts);
    if (call_ints(job->f, i)) PyErr_WriteUnraisable(job->f);
    PyEval_SaveThread();
  }
  PyEval_RestoreThread(ts);
  PyGILState_Release(outer);
  return NULL;
}
FN(cb_thread) {
  ARITY(2);
  return run_on_new_thread(thread_body, args[0], PyLong_AsLong(args[1]));
}
FN(cb_thread_kept) { return cb_thread(self, args, nargs); }

static PyMethodDef methods[] = {
    DEF(setup), DEF(nop), DEF(add), DEF(str_arg), DEF(int_list), DEF(error),
    DEF(in_numpy), DEF(in_torch), DEF(in_jax), DEF(in_own),
    DEF(new_numpy), DEF(new_numpy__native_memory), DEF(new_torch),
    DEF(new_torch__torch_allocator), DEF(new_own),
    DEF(cb_nop), DEF(cb_ints), DEF(cb_numpy), DEF(cb_numpy__shared_owner),
    DEF(cb_torch), DEF(cb_own),
    DEF(cb_ret_numpy), DEF(cb_ret_torch), DEF(cb_raise), DEF(cb_thread), DEF(cb_thread_kept),
    {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "pb_floor", NULL, -1, methods};
PyMODINIT_FUNC PyInit_pb_floor(void) { return PyModule_Create(&module); }
