/* The part of the filter that reads Python's keys, on the stable ABI.
 *
 * A call through cffi gives up the GIL and costs several times a lookup. That suits a batch of
 * hashes, but neither a single key nor the reading of keys, so those happen here. This is a second
 * module in the library that cffi builds.
 */
#include <Python.h>
#include <string.h>

#include "bloom.h"

/* Set once, by `configure`. */
static uint64_t (*xxh3)(const void *, size_t); /* NULL where xxhash does not export it. */
static PyObject *xxh3_intdigest;
static PyObject *key_bytes;

static inline bool hash_bytes(const char *bytes, Py_ssize_t size, uint64_t *hash) {
    if (xxh3) {
        *hash = xxh3(bytes, (size_t)size);
        return true;
    }
    PyObject *copy = PyBytes_FromStringAndSize(bytes, size);
    PyObject *digest = copy ? PyObject_CallFunctionObjArgs(xxh3_intdigest, copy, NULL) : NULL;
    Py_XDECREF(copy);
    if (!digest) return false;
    *hash = PyLong_AsUnsignedLongLongMask(digest);
    Py_DECREF(digest);
    return true;
}

static bool hash_decimal(long long number, uint64_t *hash) {
    char text[24], *end = text + sizeof text, *start = end;
    unsigned long long rest = (unsigned long long)number;
    if (number < 0) rest = 0 - rest;
    do *--start = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0) *--start = '-';
    return hash_bytes(start, end - start, hash);
}

/* The common types get the bytes that `key_bytes` would give them, without the call. */
static inline bool hash_key(PyObject *key, uint64_t *hash) {
    Py_ssize_t size;
    if (PyUnicode_CheckExact(key)) {
        const char *text = PyUnicode_AsUTF8AndSize(key, &size);
        if (text) return hash_bytes(text, size, hash);
        PyErr_Clear(); /* A lone surrogate. */
    } else if (PyLong_CheckExact(key)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(key, &overflow);
        if (!overflow) return hash_decimal(number, hash);
    }
    PyObject *owner =
        PyBytes_CheckExact(key) ? Py_NewRef(key) : PyObject_CallFunctionObjArgs(key_bytes, key, NULL);
    if (!owner) return false;
    char *bytes;
    bool done = PyBytes_AsStringAndSize(owner, &bytes, &size) == 0 && hash_bytes(bytes, size, hash);
    Py_DECREF(owner);
    return done;
}

/* hash_into(hashes, iterator, limit): fills a bytearray with the hashes of up to `limit` keys. After
 * an error it holds those of the keys that came before. */
static PyObject *hash_into(PyObject *module, PyObject *arguments) {
    PyObject *hashes, *iterator, *key;
    Py_ssize_t limit, count = 0, room = 0;
    char *start = NULL;
    if (!PyArg_ParseTuple(arguments, "YOn", &hashes, &iterator, &limit)) return NULL;
    if (!PyIter_Check(iterator)) return PyErr_Format(PyExc_TypeError, "expected an iterator");
    for (uint64_t hash; count < limit; count++) {
        if (count == room) {
            room = room ? 8 * room : 64;
            if (PyByteArray_Resize(hashes, room * 8) < 0) break;
            start = PyByteArray_AsString(hashes);
        }
        if (!(key = PyIter_Next(iterator))) break;
        bool done = hash_key(key, &hash);
        Py_DECREF(key);
        if (!done) break;
        memcpy(start + count * 8, &hash, 8);
    }
    if (PyByteArray_Resize(hashes, count * 8) < 0 || PyErr_Occurred()) return NULL;
    return Py_NewRef(Py_None);
}

static PyObject *configure(PyObject *module, PyObject *arguments) {
    PyObject *encode, *intdigest;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OOK", &encode, &intdigest, &address)) return NULL;
    key_bytes = Py_NewRef(encode);
    xxh3_intdigest = Py_NewRef(intdigest);
    xxh3 = (uint64_t(*)(const void *, size_t))(uintptr_t)address;
    return Py_NewRef(Py_None);
}

typedef struct {
    PyObject_HEAD
    bloom filter;
} Keyed;

static inline bloom *filter_of(PyObject *self) {
    bloom *filter = &((Keyed *)self)->filter;
    if (filter->bits) return filter;
    PyErr_SetString(PyExc_RuntimeError, "this Bloom filter's __init__ has not run");
    return NULL;
}

/* _allocate(blocks, rounds): the address of the `bloom`, which lives as long as the object. */
static PyObject *keyed_allocate(PyObject *self, PyObject *arguments) {
    bloom *filter = &((Keyed *)self)->filter;
    unsigned int blocks, rounds;
    if (!PyArg_ParseTuple(arguments, "II", &blocks, &rounds)) return NULL;
    if (filter->bits)
        return PyErr_Format(PyExc_RuntimeError, "this Bloom filter's __init__ has already run");
    if (!bloom_init(filter, blocks, rounds))
        return PyErr_Format(PyExc_MemoryError, "no memory for a Bloom filter of %llu bytes",
                            (unsigned long long)blocks * BLOOM_BLOCK_BYTES);
    return PyLong_FromVoidPtr(filter);
}

static PyObject *keyed_add(PyObject *self, PyObject *key) {
    bloom *filter = filter_of(self);
    uint64_t hash;
    if (!filter || !hash_key(key, &hash)) return NULL;
    bloom_add(filter, hash);
    return Py_NewRef(Py_None);
}

static int keyed_contains(PyObject *self, PyObject *key) {
    bloom *filter = filter_of(self);
    uint64_t hash;
    return filter && hash_key(key, &hash) ? bloom_test(filter, hash) : -1;
}

static void keyed_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    bloom_release(&((Keyed *)self)->filter);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyMethodDef keyed_methods[] = {
    {"_allocate", keyed_allocate, METH_VARARGS, NULL},
    {"add", keyed_add, METH_O, "add($self, key, /)\n--\n\nAdd one key."},
    {NULL},
};

static PyType_Slot keyed_slots[] = {
    {Py_tp_methods, keyed_methods},
    {Py_sq_contains, keyed_contains},
    {Py_tp_dealloc, keyed_dealloc},
    {0, NULL},
};

static PyType_Spec keyed_spec = {
    .name = "tiered._bloom._keyed.Keyed",
    .basicsize = sizeof(Keyed),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = keyed_slots,
};

static int populate(PyObject *module) {
    PyObject *type = PyType_FromSpec(&keyed_spec);
    int result = PyModule_AddObjectRef(module, "Keyed", type);
    Py_XDECREF(type);
    return result;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"hash_into", hash_into, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef_Slot steps[] = {
    {Py_mod_exec, populate},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_keyed", .m_methods = functions, .m_slots = steps,
};

PyMODINIT_FUNC PyInit__keyed(void) { return PyModuleDef_Init(&definition); }
