/* The module `_kernels`: buffers in, buffers out. Sizes are checked here, and the work is done without the GIL.
 *
 * A further kernel is a file of plain C, a function here that checks its buffers, and a line in `FUNCTIONS` and in
 * _kernels.pyi. setup.py compiles every file of this folder. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sys/mman.h>

#include "json_lines.h"
#include "rows.h"
#include "tokenizer.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Buffers */

static bool holds(const Py_buffer *buffer, size_t item_size, size_t alignment) {
    return (size_t)buffer->len % item_size == 0 && (buffer->len == 0 || (uintptr_t)buffer->buf % alignment == 0);
}

static Text bytes_of(const Py_buffer *buffer) {
    const uint8_t *start = buffer->buf;
    return (Text){start, buffer->len ? start + buffer->len : start};
}

static bool read_numbers(const Py_buffer *buffer, Numbers *numbers) {
    *numbers = (Numbers){buffer->buf, (size_t)buffer->len / sizeof(int64_t)};
    return holds(buffer, sizeof(int64_t), _Alignof(int64_t));
}

static void release(Py_buffer *buffers, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
}

static PyObject *to_bytearray(const Vector *vector) {
    return PyByteArray_FromStringAndSize((const char *)vector->data, (Py_ssize_t)vector->size);
}

static PyObject *raise_status(Status status) {
    if (status == NO_MEMORY) return PyErr_NoMemory();
    if (status != RAISED) PyErr_SetString(PyExc_ValueError, "A table or an offset is damaged.");
    return NULL;
}

/* A tuple of the vectors' bytes, or None after REFUSED, or an exception. The vectors are freed. */
static PyObject *hand_over(Status status, Vector **vectors, size_t count) {
    PyObject *results = status == OK ? PyTuple_New((Py_ssize_t)count)
                        : status == REFUSED ? Py_NewRef(Py_None)
                        : raise_status(status);
    for (size_t i = 0; i < count; i++) {
        if (results && status == OK) {
            PyObject *result = to_bytearray(vectors[i]);
            if (!result || PyTuple_SetItem(results, (Py_ssize_t)i, result) < 0) Py_CLEAR(results);
        }
        free(vectors[i]->data);
    }
    return results;
}

/* Hash tables */

static PyObject *hash_rows(const Pair *rows, size_t row_count) {
    size_t count = 1;
    while (count <= 2 * row_count) count *= 2;
    Vector table = {0};
    if (reserve(&table, count * sizeof(Pair)) != OK) return PyErr_NoMemory();
    table.size = count * sizeof(Pair);
    Py_BEGIN_ALLOW_THREADS
    memset(table.data, 0xFF, table.size);
    for (size_t i = 0; i < row_count; i++) insert_pair((Pair *)table.data, count, rows[i]);
    Py_END_ALLOW_THREADS
    PyObject *result = to_bytearray(&table);
    free(table.data);
    return result;
}

static PyObject *hash_pairs(PyObject *module, PyObject *arguments) {
    Py_buffer rows;
    if (!PyArg_ParseTuple(arguments, "y*", &rows)) return NULL;
    bool is_whole = holds(&rows, sizeof(Pair), _Alignof(Pair));
    PyObject *result = is_whole ? hash_rows(rows.buf, (size_t)rows.len / sizeof(Pair)) : raise_status(DAMAGED);
    PyBuffer_Release(&rows);
    return result;
}

static bool read_pairs(const Py_buffer *buffer, Pairs *pairs) {
    *pairs = (Pairs){buffer->buf, (size_t)buffer->len / sizeof(Pair)};
    return holds(buffer, sizeof(Pair), _Alignof(Pair)) && pairs->count > 0 && (pairs->count & (pairs->count - 1)) == 0;
}

/* A tokenizer's memory */

static const char MEMORY[] = "batchwright.memory";
#define HUGE_PAGE (1 << 21)

/* `memory` lies in `block`, at the start of a huge page. `is_busy` is guarded by the GIL. */
typedef struct {
    Memory *memory;
    bool is_busy;
    uint8_t block[sizeof(Memory) + HUGE_PAGE];
} Holder;

static void free_memory(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, MEMORY)); }

static PyObject *new_memory(PyObject *module, PyObject *unused) {
    Holder *holder = calloc(1, sizeof *holder); /* Pages that no word touches take no room. */
    if (!holder) return PyErr_NoMemory();
    holder->memory = (Memory *)(holder->block + -(uintptr_t)holder->block % HUGE_PAGE);
#ifdef MADV_HUGEPAGE
    /* Buckets are read at random. This is only a hint, so it may fail. */
    madvise(holder->memory->cache.buckets, sizeof holder->memory->cache.buckets, MADV_HUGEPAGE);
#endif
    PyObject *capsule = PyCapsule_New(holder, MEMORY, free_memory);
    if (!capsule) free(holder);
    return capsule;
}

/* Questions to the reference, for which the GIL is taken back */

typedef struct {
    PyObject *normalize;
    PyThreadState *thread;
} Reference;

static Status ask_normal_form(void *context, Text word, Vector *normal) {
    Reference *reference = context;
    PyEval_RestoreThread(reference->thread);
    PyObject *answer = PyObject_CallFunction(reference->normalize, "s#", word.start, (Py_ssize_t)size_of(word));
    Py_ssize_t size = 0;
    const char *bytes = answer && answer != Py_None ? PyUnicode_AsUTF8AndSize(answer, &size) : NULL;
    Status status = bytes ? append(normal, bytes, (size_t)size) : answer == Py_None ? REFUSED : RAISED;
    Py_XDECREF(answer);
    reference->thread = PyEval_SaveThread();
    return status;
}

/* Encoding */

enum { RULES, TOKENS, TRIE, MERGES, CHARACTERS, TEXT, OFFSETS, BUFFER_COUNT };

static bool is_character_table(const Py_buffer *buffer) { return buffer->len == CODE_POINTS * sizeof(Entry); }

static PyObject *new_characters(PyObject *module, PyObject *arguments) {
    Py_buffer given[2];
    if (!PyArg_ParseTuple(arguments, "y*y*", &given[0], &given[1])) return NULL;
    Vector codes = {0};
    Status status = DAMAGED;
    Py_BEGIN_ALLOW_THREADS
    if (is_character_table(&given[0])) status = find_new_characters(given[0].buf, bytes_of(&given[1]), &codes);
    Py_END_ALLOW_THREADS
    release(given, LENGTH(given));
    PyObject *result = status == OK ? to_bytearray(&codes) : raise_status(status);
    free(codes.data);
    return result;
}

static bool read_tables(Job *job, const Py_buffer *buffers) {
    job->characters = buffers[CHARACTERS].buf;
    job->rules = buffers[RULES].buf;
    job->tokens = buffers[TOKENS].buf;
    job->token_count = (size_t)buffers[TOKENS].len / sizeof(Token) - 1;
    return buffers[RULES].len == sizeof(Rules) && holds(&buffers[RULES], sizeof(Rules), _Alignof(Rules)) &&
           buffers[TOKENS].len > 0 && holds(&buffers[TOKENS], sizeof(Token), _Alignof(Token)) &&
           read_pairs(&buffers[TRIE], &job->trie) && read_pairs(&buffers[MERGES], &job->merges) &&
           is_character_table(&buffers[CHARACTERS]);
}

/* `borders` gets the offsets of the texts' ids, and `refused` the indices of the texts that got none. */
static Status encode_texts(Job *job, const Py_buffer *offsets, Vector *borders, Vector *refused) {
    const int64_t *places = offsets->buf;
    int64_t count = offsets->len / (int64_t)sizeof *places - 1, border = 0;
    size_t likely = size_of(job->buffer) / 2; /* Tokens. Room that stays untouched costs nothing. */
    TRY(reserve(&job->ids, likely * sizeof(uint32_t)));
    TRY(reserve(&job->spans, job->wants_spans ? likely * 2 * sizeof(int64_t) : 0));
    TRY(append(borders, &border, sizeof border));
    for (int64_t index = 0; index < count; index++) {
        int64_t start = places[index], end = places[index + 1];
        if (start < 0 || end < start || (uint64_t)end > size_of(job->buffer)) return DAMAGED;
        size_t ids_before = job->ids.size, spans_before = job->spans.size;
        const uint8_t *first = job->buffer.start;
        Status status = start == end ? OK : encode_text(job, (Text){first + start, first + end});
        if (status == REFUSED) {
            job->ids.size = ids_before;
            job->spans.size = spans_before;
            status = append(refused, &index, sizeof index);
        }
        TRY(status);
        border = (int64_t)(job->ids.size / sizeof(uint32_t));
        TRY(append(borders, &border, sizeof border));
    }
    return OK;
}

static PyObject *run_job(Holder *holder, const Py_buffer *buffers, Reference *reference, bool wants_spans) {
    Job job = {
        .memory = holder->memory,
        .reference = reference,
        .normalize = ask_normal_form,
        .buffer = bytes_of(&buffers[TEXT]),
        .wants_spans = wants_spans,
    };
    if (!read_tables(&job, buffers) || !holds(&buffers[OFFSETS], sizeof(int64_t), _Alignof(int64_t)))
        return raise_status(DAMAGED);
    if (holder->is_busy) return PyErr_Format(PyExc_RuntimeError, "Two calls cannot share a memory at one time.");

    Vector borders = {0}, refused = {0};
    holder->is_busy = true;
    reference->thread = PyEval_SaveThread();
    Status status = encode_texts(&job, &buffers[OFFSETS], &borders, &refused);
    PyEval_RestoreThread(reference->thread);
    holder->is_busy = false;

    Vector *results[] = {&job.ids, &borders, &job.spans, &refused};
    Vector *scratch[] = {&job.normal, &job.marked, &job.nodes, &job.heap};
    for (size_t i = 0; i < LENGTH(scratch); i++) free(scratch[i]->data);
    return hand_over(status, results, LENGTH(results));
}

static PyObject *encode(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    Py_buffer buffers[BUFFER_COUNT];
    Reference reference;
    int wants_spans;
    if (!PyArg_ParseTuple(arguments, "Oy*y*y*y*y*Oy*y*p", &capsule, &buffers[RULES], &buffers[TOKENS], &buffers[TRIE],
                          &buffers[MERGES], &buffers[CHARACTERS], &reference.normalize, &buffers[TEXT],
                          &buffers[OFFSETS], &wants_spans))
        return NULL;
    Holder *holder = PyCapsule_GetPointer(capsule, MEMORY);
    PyObject *results = holder ? run_job(holder, buffers, &reference, wants_spans) : NULL;
    release(buffers, BUFFER_COUNT);
    return results;
}

/* JSON Lines */

static PyObject *take_json_column(PyObject *module, PyObject *arguments) {
    Py_buffer given[2];
    if (!PyArg_ParseTuple(arguments, "y*y*", &given[0], &given[1])) return NULL;
    Column column = {0};
    Status status;
    Py_BEGIN_ALLOW_THREADS
    status = take_column(bytes_of(&given[0]), bytes_of(&given[1]), &column);
    Py_END_ALLOW_THREADS
    release(given, LENGTH(given));
    Vector *results[] = {&column.texts, &column.offsets, &column.rest};
    return hand_over(status, results, LENGTH(results));
}

/* Gathering */

static const char SOURCES[] = "batchwright.sources";

/* The first `count` buffers are held, so their memory stays where it is. `texts` lies after the last buffer. */
typedef struct {
    size_t count;
    Text *texts;
    Py_buffer buffers[];
} Sources;

static void free_sources(PyObject *capsule) {
    Sources *sources = PyCapsule_GetPointer(capsule, SOURCES);
    release(sources->buffers, sources->count);
    free(sources);
}

static PyObject *hold(PyObject *module, PyObject *tuple) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0) return NULL;
    Sources *sources = calloc(1, sizeof *sources + (size_t)count * (sizeof(Py_buffer) + sizeof(Text)));
    if (!sources) return PyErr_NoMemory();
    sources->texts = (Text *)(sources->buffers + count);
    PyObject *capsule = PyCapsule_New(sources, SOURCES, free_sources);
    if (!capsule) free(sources);
    for (Py_ssize_t i = 0; capsule && i < count; i++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, i), &sources->buffers[i], PyBUF_SIMPLE) < 0) Py_CLEAR(capsule);
        else sources->texts[sources->count++] = bytes_of(&sources->buffers[i]);
    }
    return capsule;
}

static PyObject *join_pieces(const Pieces *pieces) {
    size_t size;
    Status status = measure_pieces(pieces, &size);
    PyObject *result = status == OK ? PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size) : raise_status(status);
    if (!result) return NULL;
    uint8_t *out = (uint8_t *)PyByteArray_AsString(result);
    Py_BEGIN_ALLOW_THREADS
    status = gather_pieces(pieces, out, size);
    Py_END_ALLOW_THREADS
    if (status == OK) return result;
    Py_DECREF(result);
    return raise_status(status);
}

static PyObject *gather(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *result = NULL;
    Py_ssize_t item_size;
    Py_buffer given[3];
    if (!PyArg_ParseTuple(arguments, "Ony*y*y*", &capsule, &item_size, &given[0], &given[1], &given[2])) return NULL;
    const Sources *sources = PyCapsule_GetPointer(capsule, SOURCES);
    if (sources) {
        Pieces pieces = {.sources = sources->texts, .source_count = sources->count, .item_size = (size_t)item_size};
        bool is_whole = item_size > 0 && given[0].len == given[1].len && given[1].len == given[2].len &&
                        read_numbers(&given[0], &pieces.numbers) && read_numbers(&given[1], &pieces.starts) &&
                        read_numbers(&given[2], &pieces.lengths);
        result = is_whole ? join_pieces(&pieces) : raise_status(DAMAGED);
    }
    release(given, LENGTH(given));
    return result;
}

/* Laying out */

/* `out` must hold exactly `count` rows. */
static bool read_rows(const Py_buffer *out, size_t count, Py_ssize_t item_size, bool pads_left, Rows *rows) {
    if (item_size <= 0) return false;
    size_t width = count ? (size_t)(out->len / item_size) / count : 0;
    *rows = (Rows){out->buf, count, width, (size_t)item_size, pads_left};
    return count * width * (size_t)item_size == (size_t)out->len;
}

static PyObject *none_unless_failed(Status status) { return status == OK ? Py_NewRef(Py_None) : raise_status(status); }

static PyObject *pad(PyObject *module, PyObject *arguments) {
    enum { OUT, VALUES, LENGTHS, FILL, COUNT };
    Py_buffer given[COUNT];
    int left;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*p", &given[OUT], &given[VALUES], &given[LENGTHS], &given[FILL], &left))
        return NULL;
    Numbers lengths;
    Rows rows;
    Status status = DAMAGED;
    if (read_numbers(&given[LENGTHS], &lengths) &&
        read_rows(&given[OUT], lengths.count, given[FILL].len, left, &rows)) {
        Py_BEGIN_ALLOW_THREADS
        status = pad_rows(rows, bytes_of(&given[VALUES]), lengths, given[FILL].buf);
        Py_END_ALLOW_THREADS
    }
    release(given, COUNT);
    return none_unless_failed(status);
}

static PyObject *number(PyObject *module, PyObject *arguments) {
    enum { IDS, POSITIONS, LENGTHS, COUNTS, COUNT };
    Py_buffer given[COUNT];
    Py_ssize_t size;
    long long first;
    int left;
    if (!PyArg_ParseTuple(arguments, "w*w*ny*y*Lp", &given[IDS], &given[POSITIONS], &size, &given[LENGTHS],
                          &given[COUNTS], &first, &left))
        return NULL;
    Numbers lengths, counts;
    Rows ids, positions;
    Status status = DAMAGED;
    if ((size == 4 || size == 8) && given[IDS].len == given[POSITIONS].len &&
        holds(&given[IDS], (size_t)size, (size_t)size) && holds(&given[POSITIONS], (size_t)size, (size_t)size) &&
        read_numbers(&given[LENGTHS], &lengths) && read_numbers(&given[COUNTS], &counts) &&
        read_rows(&given[IDS], counts.count, size, left, &ids) &&
        read_rows(&given[POSITIONS], counts.count, size, left, &positions)) {
        Py_BEGIN_ALLOW_THREADS
        status = number_tokens(ids, positions, lengths, counts, first);
        Py_END_ALLOW_THREADS
    }
    release(given, COUNT);
    return none_unless_failed(status);
}

/* The module. _kernels.pyi describes its functions. */

static PyMethodDef FUNCTIONS[] = {
    {"hash_pairs", hash_pairs, METH_VARARGS, NULL},
    {"new_memory", new_memory, METH_NOARGS, NULL},
    {"new_characters", new_characters, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"take_json_column", take_json_column, METH_VARARGS, NULL},
    {"hold", hold, METH_O, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"pad_rows", pad, METH_VARARGS, NULL},
    {"number_tokens", number, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&MODULE); }
