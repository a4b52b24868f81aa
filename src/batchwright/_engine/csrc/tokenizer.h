/* Texts to ids. splitting.c cuts a text into words, and models.c encodes those that the word cache lacks.
 *
 * Nothing here knows Unicode: the reference is asked once about each character, and normalises the unusual words.
 * tokenizer/tables.py builds the tables, and has the same numbers for the enums. */
#ifndef TOKENIZER_H
#define TOKENIZER_H

#include "pairs.h"
#include "word_cache.h"

enum Splitter { BYTE_LEVEL, WHITE_SPACE, METASPACE };
enum Model { BPE, WORDPIECE, UNIGRAM };
/* Which stretches between added tokens get a mark in front. Only EVEN_IF_MARKED puts one before a space. */
enum Prepend { NEVER, FIRST, ALWAYS, EVEN_IF_MARKED };
enum Root { PIECES, CONTINUATIONS, ADDED, NORMALIZED_ADDED };
enum Trait { STRIPS_LEFT = 1, STRIPS_RIGHT = 2, SINGLE_WORD = 4 };
/* A character's class is one kind, with flags. HAS_FORM says that its normal form is the same beside any others that
 * have one. HAS_FORM_AFTER_WIDE says so only where it follows a character of three bytes or more. RESPELLED is a form
 * that is not one character of the same size. */
enum Class { LETTER = 1, NUMBER, PUNCTUATION, SPACE, KIND = 7, HAS_FORM = 8, HAS_FORM_AFTER_WIDE = 16, RESPELLED = 32 };

/* What tokenizer/characters.py has found out about a code point. The class is 0 until then. */
typedef struct {
    uint8_t class, size, form[14];
} Entry;

typedef struct {
    uint32_t splitter, model, prepend;
    uint32_t splits_at_marks, isolates_punctuation, normalizes;
    uint32_t unknown_id, longest_word;
    uint32_t added_roots;         /* Bit `root` is set if there is any token under that root. */
    uint32_t only_beginnings[4];  /* The byte with which all tokens under a root begin, or NONE. */
    uint32_t byte_ids[256];       /* NONE for a byte that has no token. */
    uint8_t begins_added[256];    /* Bit `root` is set if a token under that root begins with the byte. */
    uint8_t joins[256][256];      /* 0 where a word may be cut between two bytes with no change to its ids. */
} Rules;

typedef struct {
    double score;
    uint32_t size; /* The bytes of text that it stands for, with a mark as one. NONE if that varies. */
    uint32_t traits;
} Token;

#define SHAPE_TRIPLES (8 * 8 * 8)
#define FILTER_BITS (1 << 19)

/* What lasts from call to call. All zeros is its start. */
typedef struct {
    WordCache cache;
    uint8_t shapes[256], verdicts[SHAPE_TRIPLES]; /* For the byte-level splitter. */
    uint8_t merge_filter[FILTER_BITS / 8];        /* A pair whose hash has no bit here is no merge. */
} Memory;

/* One call's work. Tables may be damaged, so an id is checked against `token_count` wherever it is an index. */
typedef struct Job {
    const Rules *rules;
    const Token *tokens;
    size_t token_count;
    Pairs trie, merges;
    const Entry *characters; /* One for each code point. */
    Memory *memory;

    void *reference;
    Status (*normalize)(void *reference, Text word, Vector *normal);

    Text buffer; /* All texts of the call. */
    bool wants_spans;
    Vector ids;   /* uint32 */
    Vector spans; /* Two int64 for each id: where in `buffer` its characters start and end. */
    Vector normal, marked, nodes, heap; /* Scratch. */
} Job;

INLINE Status emit(Job *job, uint32_t id) {
    return id < job->token_count ? append(&job->ids, &id, sizeof id) : DAMAGED;
}

/* Both append to the job's ids. After REFUSED, the caller drops what was appended. */
Status encode_text(Job *job, Text text);
Status run_model(Job *job, Text word);

/* Append to `codes`, as uint32, each character of the text that has no entry yet. */
Status find_new_characters(const Entry *characters, Text text, Vector *codes);

/* Call it once, before any word is encoded. */
void fill_merge_filter(Memory *memory, Pairs merges);

#endif
