/* `live_tensors.py` without its records: takes steps through the allocator, and gives the outcome of each. */

/* No format may hold a `#`: built with the headers of Python 3.13, those fail on older releases. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "allocator.h"

enum { DO_ALLOCATE, DO_FREE, DO_FREE_EARLIER, DO_EMPTY_CACHE, DO_ALLOCATE_ELASTIC };

typedef struct {
    Int action, operand, slot, stream;
} Event;

typedef struct {
    Int tensor, name, transient;
} Survivor;

typedef struct {
    const char *events, *survivors, *sizes; /* Python does not promise that bytes are aligned. */
    Py_ssize_t event_bytes, survivor_bytes, tensors, trace;
    int lane;
} Step;

typedef struct Resident {
    Block *block;
    int transient;
    Int born;
    struct Resident *next_spare;
} Resident;

typedef struct {
    Allocator allocator;
    List blocks;    /* Those of the running step, by tensor. */
    List held;      /* The size of each, which outlasts its free. */
    List residents; /* For each name a list, the oldest first. */
    Resident *spare;
    Int count;
    struct {
        Int number, trace;
    } latest[2]; /* The latest step of the training and of the evaluation. */
} Memory;

static List *named(Memory *m, Int name) { return entry(&m->allocator.arena, &m->residents, name, sizeof(List)); }

static void release_resident(Memory *m, List *queue, Int index) {
    Resident *resident = remove_at(queue, index);
    release(&m->allocator, resident->block);
    resident->next_spare = m->spare;
    m->spare = resident;
}

static void release_transients(Memory *m, Int born) {
    for (Int name = 0; name < m->residents.count; name++) {
        List *queue = named(m, name);
        for (Int index = queue->count - 1; index >= 0; index--) {
            const Resident *resident = queue->items[index];
            if (resident->transient && resident->born == born) release_resident(m, queue, index);
        }
    }
}

static void settle(Memory *m, const Step *step) {
    Arena *arena = &m->allocator.arena;
    if (m->latest[step->lane].trace != step->trace) release_transients(m, m->latest[step->lane].number);
    m->latest[step->lane].number = ++m->count;
    m->latest[step->lane].trace = step->trace;
    for (Py_ssize_t at = 0; at < step->survivor_bytes; at += sizeof(Survivor)) {
        Survivor survivor;
        memcpy(&survivor, step->survivors + at, sizeof survivor);
        Resident *resident = m->spare ? m->spare : take(arena, sizeof(Resident));
        m->spare = resident->next_spare;
        *resident = (Resident){m->blocks.items[survivor.tensor], survivor.transient != 0, m->count, NULL};
        append(arena, named(m, survivor.name), resident);
    }
}

/* The tensor that cannot be allocated, or -1. */
static Int run(Memory *m, const Step *step) {
    Allocator *a = &m->allocator;
    reserve(&a->arena, &m->blocks, step->tensors + 1);
    void **blocks = memset(m->blocks.items, 0, step->tensors * sizeof(void *));
    reserve(&a->arena, &m->held, step->tensors * sizeof(Int) / sizeof(void *) + 1);
    Int *held = memset(m->held.items, 0, step->tensors * sizeof(Int));
    a->peak_allocated = a->allocated;
    a->peak_reserved = a->reserved;
    for (Py_ssize_t at = 0; at < step->event_bytes; at += sizeof(Event)) {
        Event event;
        memcpy(&event, step->events + at, sizeof event);
        if (event.action == DO_ALLOCATE || event.action == DO_ALLOCATE_ELASTIC) {
            Int size;
            memcpy(&size, step->sizes + event.slot * sizeof size, sizeof size);
            Block *block = blocks[event.operand] = size ? allocate(a, size, event.stream) : NULL;
            if (block) held[event.operand] = block->size;
            else if (size && event.action == DO_ALLOCATE) return event.operand;
        } else if (event.action == DO_FREE) {
            release(a, blocks[event.operand]);
            blocks[event.operand] = NULL;
        } else if (event.action == DO_FREE_EARLIER) {
            List *queue = named(m, event.operand);
            if (queue->count) release_resident(m, queue, 0);
        } else {
            empty_cache(a);
        }
    }
    settle(m, step);
    return -1;
}

/* 1 if the step ran, 0 if it did not fit, and -1 with an exception. */
static int run_item(Memory *m, PyObject *item, PyObject *outcomes, int with_blocks) {
    Step s;
    PyObject *events, *survivors, *sizes;
    if (!PyArg_ParseTuple(item, "SSSnnp", &events, &survivors, &sizes, &s.tensors, &s.trace, &s.lane))
        return -1;
    s.events = PyBytes_AsString(events), s.event_bytes = PyBytes_Size(events);
    s.survivors = PyBytes_AsString(survivors), s.survivor_bytes = PyBytes_Size(survivors);
    s.sizes = PyBytes_AsString(sizes);
    if (setjmp(m->allocator.arena.exhausted)) {
        PyErr_NoMemory();
        return -1;
    }
    long long failed = run(m, &s);
    const Allocator *a = &m->allocator;
    PyObject *outcome = Py_BuildValue(
        "LLLLLLLN", failed, (long long)a->peak_allocated, (long long)a->peak_reserved, (long long)a->retries,
        (long long)a->allocated, (long long)a->reserved, (long long)a->taken,
        PyBytes_FromStringAndSize((const char *)m->held.items, with_blocks ? s.tensors * (Py_ssize_t)sizeof(Int) : 0));
    int raised = !outcome || PyList_Append(outcomes, outcome) < 0;
    Py_XDECREF(outcome);
    return raised ? -1 : failed < 0;
}

static PyObject *replay(PyObject *module, PyObject *arguments) {
    PyObject *steps, *item;
    long long capacity, allowed, device_total, large_segment_size;
    int expandable, with_blocks, status = 1;
    if (!PyArg_ParseTuple(arguments, "OLLLLpp", &steps, &capacity, &allowed, &device_total, &large_segment_size,
                          &expandable, &with_blocks))
        return NULL;
    Memory memory = {.allocator = {.capacity = capacity,
                                   .allowed = allowed,
                                   .device_total = device_total,
                                   .large_segment_size = large_segment_size,
                                   .expandable = expandable}};
    PyObject *iterator = PyObject_GetIter(steps), *outcomes = iterator ? PyList_New(0) : NULL;
    while (outcomes && status > 0 && (item = PyIter_Next(iterator))) {
        status = run_item(&memory, item, outcomes, with_blocks);
        Py_DECREF(item);
    }
    give_back(&memory.allocator.arena);
    Py_XDECREF(iterator);
    if (PyErr_Occurred()) Py_CLEAR(outcomes);
    return outcomes;
}

static PyMethodDef methods[] = {{"replay", replay, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "loop", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit_loop(void) { return PyModule_Create(&definition); }
