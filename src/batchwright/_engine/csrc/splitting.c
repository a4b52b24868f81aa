/* From a text to its added tokens and words, and from each word to its ids. Read it from the end. */
#include "tokenizer.h"

/* SentencePiece's spelling of a space. */
static const uint8_t MARK[] = {0xE2, 0x96, 0x81};

INLINE bool starts_with_mark(const uint8_t *at, const uint8_t *end) {
    return (size_t)(end - at) >= sizeof MARK && memcmp(at, MARK, sizeof MARK) == 0;
}

/* Characters */

Status find_new_characters(const Entry *characters, Text text, Vector *codes) {
    uint8_t *seen = calloc(CODE_POINTS / 8, 1);
    Status status = seen ? OK : NO_MEMORY;
    for (const uint8_t *at = text.start; at < text.end && status == OK;) {
        while (text.end - at > 8 && !(load_eight(at) & 0x8080808080808080u)) at += 8;
        Character character = decode(at, text.end);
        uint32_t code = character.code;
        at += character.size;
        if (code == NOT_UTF8 || characters[code].class || seen[code / 8] >> code % 8 & 1) continue;
        seen[code / 8] |= (uint8_t)(1 << code % 8);
        status = append(codes, &code, sizeof code);
    }
    free(seen);
    return status;
}

/* The entry of the character at `*at`, which moves past it. A text with an unknown character is refused. */
INLINE Status read_entry(const Job *job, const uint8_t **at, const uint8_t *end, const Entry **entry) {
    Character character = decode(*at, end);
    if (character.code == NOT_UTF8 || job->characters[character.code].class == 0) return REFUSED;
    *entry = &job->characters[character.code];
    *at += character.size;
    return OK;
}

INLINE Status read_kind(const Job *job, const uint8_t **at, const uint8_t *end, uint8_t *kind) {
    const Entry *entry;
    TRY(read_entry(job, at, end, &entry));
    *kind = entry->class & KIND;
    return OK;
}

/* Move `*at` past all characters of one kind. */
INLINE Status skip_kind(const Job *job, const uint8_t **at, const uint8_t *end, uint8_t kind) {
    for (const uint8_t *next = *at; next < end; *at = next) {
        uint8_t found;
        TRY(read_kind(job, &next, end, &found));
        if (found != kind) break;
    }
    return OK;
}

/* The start of the last character of a text that is not empty. */
static const uint8_t *last_character(Text text) {
    const uint8_t *at = text.end - 1;
    while (at > text.start && is_continuation(*at)) at--;
    return at;
}

/* The first byte with which an added token under `root` may begin, or NULL. */
INLINE const uint8_t *find_beginning(const Rules *rules, uint32_t root, Text rest) {
    if (!(rules->added_roots >> root & 1) || rest.start == rest.end) return NULL;
    if (rules->only_beginnings[root] != NONE)
        return memchr(rest.start, (uint8_t)rules->only_beginnings[root], size_of(rest));
    while (rest.start < rest.end && !(rules->begins_added[*rest.start] >> root & 1)) rest.start++;
    return rest.start < rest.end ? rest.start : NULL;
}

/* The first added token under `root`, and the longest there. `rest->start` moves to it, or to the end. */
static Match find_added(const Job *job, uint32_t root, Text *rest) {
    for (const uint8_t *at; (at = find_beginning(job->rules, root, *rest)); rest->start++) {
        rest->start = at;
        Match match = longest_match(job->trie, root, *rest);
        if (match.id != NONE) return match;
    }
    rest->start = rest->end;
    return (Match){NONE, rest->end};
}

/* Words that the cache lacks */

/* Spell spaces as marks, with one more in front if `is_marked`, and give the model each part. */
static Status encode_with_marks(Job *job, Text word, bool is_marked) {
    job->marked.size = 0;
    if (is_marked) TRY(append(&job->marked, MARK, sizeof MARK));
    for (const uint8_t *at = word.start; at < word.end; at++)
        TRY(*at == ' ' ? append(&job->marked, MARK, sizeof MARK) : append(&job->marked, at, 1));
    Text rest = text_of(&job->marked);
    for (const uint8_t *at = rest.start; job->rules->splits_at_marks && at < rest.end; at++) {
        if (at == rest.start || !starts_with_mark(at, rest.end)) continue;
        TRY(run_model(job, (Text){rest.start, at}));
        rest.start = at;
    }
    return run_model(job, rest);
}

static Status ask_reference(Job *job, Text word, bool *is_respelled) {
    job->normal.size = 0;
    TRY(job->normalize(job->reference, word, &job->normal));
    *is_respelled = job->normal.size != size_of(word) || memcmp(job->normal.data, word.start, size_of(word)) != 0;
    return OK;
}

/* Fill the job's `normal`: with the characters' forms if all have one, else with the reference's answer. */
static Status normalize_word(Job *job, Text word, bool *is_respelled) {
    uint8_t usable = HAS_FORM;
    job->normal.size = 0;
    for (const uint8_t *at = word.start; at < word.end;) {
        bool is_wide = *at >= 0xE0;
        const Entry *entry;
        TRY(read_entry(job, &at, word.end, &entry));
        if (!(entry->class & usable)) return ask_reference(job, word, is_respelled);
        size_t size = entry->size;
        if (size > sizeof entry->form) return DAMAGED;
        TRY(reserve(&job->normal, sizeof entry->form));
        memcpy(job->normal.data + job->normal.size, entry->form, sizeof entry->form);
        job->normal.size += size;
        *is_respelled |= (entry->class & RESPELLED) != 0;
        usable = is_wide ? HAS_FORM | HAS_FORM_AFTER_WIDE : HAS_FORM;
    }
    return OK;
}

/* Once it is normalised, a word may hold further spaces and punctuation. */
static Status encode_normalized(Job *job, Text word, bool is_marked, bool *is_respelled) {
    TRY(normalize_word(job, word, is_respelled));
    Text rest = text_of(&job->normal), searched = rest;
    if (find_added(job, NORMALIZED_ADDED, &searched).id != NONE) return REFUSED;
    bool has_marks = job->rules->prepend != NEVER;
    while (rest.start < rest.end) {
        Text part = {rest.start, rest.start};
        uint8_t kind;
        TRY(read_kind(job, &part.end, rest.end, &kind));
        if (kind == LETTER) TRY(skip_kind(job, &part.end, rest.end, LETTER));
        if (kind == SPACE) *is_respelled = is_marked = true;
        else if (has_marks) TRY(encode_with_marks(job, part, is_marked && !starts_with_mark(part.start, part.end)));
        else TRY(run_model(job, part));
        rest.start = part.end;
    }
    return OK;
}

/* No merge joins two bytes that no piece has side by side, so BPE can take the word in parts, which is quicker. */
static Status encode_in_parts(Job *job, Text word) {
    for (const uint8_t *at = word.start + 1; at < word.end; at++) {
        if (job->rules->joins[at[-1]][*at]) continue;
        TRY(run_model(job, (Text){word.start, at}));
        word.start = at;
    }
    return run_model(job, word);
}

static Status encode_new_word(Job *job, Text word, bool is_marked, bool *is_respelled) {
    switch (job->rules->splitter) {
        case BYTE_LEVEL: return encode_in_parts(job, word);
        case METASPACE: return encode_with_marks(job, word, is_marked);
        default: return encode_normalized(job, word, is_marked, is_respelled);
    }
}

/* Words */

INLINE Status emit_span(Job *job, const uint8_t *start, const uint8_t *end) {
    int64_t span[] = {start - job->buffer.start, end - job->buffer.start};
    return append(&job->spans, span, sizeof span);
}

/* The spans of a word's ids, which follow `before` bytes of ids. Sizes that do not add up leave it to the reference.
 * A token covers whole characters, and a mark that was put in front covers the first. */
static Status emit_word_spans(Job *job, Text word, bool is_marked, size_t before) {
    const uint32_t *ids = (const uint32_t *)job->ids.data;
    int64_t size = (int64_t)size_of(word), place = -(int64_t)is_marked;
    for (size_t i = before / sizeof *ids; i < job->ids.size / sizeof *ids; i++) {
        if (ids[i] >= job->token_count) return DAMAGED;
        int64_t start = place < 0 ? 0 : place;
        place += job->tokens[ids[i]].size;
        if (start >= size || place > size) return REFUSED;
        int64_t end = place > start ? place : start + 1;
        while (start > 0 && is_continuation(word.start[start])) start--;
        while (end < size && is_continuation(word.start[end])) end++;
        TRY(emit_span(job, word.start + start, word.start + end));
    }
    return place == size ? OK : REFUSED;
}

INLINE Status emit_cached(Job *job, const Slot *slot) {
    size_t size = slot->count * sizeof(uint32_t);
    if (slot->overflows) return append(&job->ids, job->memory->cache.overflow + slot->ids[0], size);
    /* Copying a fixed size takes no branch. */
    TRY(reserve(&job->ids, sizeof slot->ids));
    memcpy(job->ids.data + job->ids.size, slot->ids, sizeof slot->ids);
    job->ids.size += size;
    return OK;
}

/* `text` is not empty. `is_marked` puts a mark in front of it. */
typedef struct {
    Text text;
    bool is_marked;
    Key key; /* All zeros if the word is too long for the cache. */
    const Slot *bucket;
} Word;

/* Its bucket is fetched while the next words are found. */
INLINE Word make_word(const Job *job, const uint8_t *start, const uint8_t *end, bool is_marked) {
    Word word = {{start, end}, is_marked, {0, 0}, NULL};
    if (size_of(word.text) <= LONGEST_CACHED) word.key = key_of(word.text, job->buffer.end, is_marked);
    word.bucket = bucket_of(&job->memory->cache, word.key);
    __builtin_prefetch(word.bucket);
    return word;
}

INLINE Status encode_word(Job *job, const Word *word) {
    WordCache *cache = &job->memory->cache;
    size_t before = job->ids.size;
    bool is_cacheable = size_of(word->text) <= LONGEST_CACHED, is_respelled = false;
    const Slot *slot = is_cacheable ? find_word(cache, word->key, word->text) : NULL;
    if (slot) {
        TRY(emit_cached(job, slot));
        is_respelled = slot->is_respelled;
    } else {
        TRY(encode_new_word(job, word->text, word->is_marked, &is_respelled));
        size_t count = (job->ids.size - before) / sizeof(uint32_t);
        if (is_cacheable && count > 0)
            keep_word(cache, word->key, word->text, job->ids.data + before, count, is_respelled);
    }
    if (!job->wants_spans) return OK;
    return is_respelled ? REFUSED : emit_word_spans(job, word->text, word->is_marked, before);
}

/* The usual case, in a tight loop: words whose ids lie in their slots. `*done` moves up to the first other word. */
INLINE Status emit_short_words(Job *job, const Word *words, size_t count, size_t *done) {
    TRY(reserve(&job->ids, count * IDS_IN_SLOT * sizeof(uint32_t)));
    uint8_t *out = job->ids.data + job->ids.size;
    size_t i = *done;
    for (; i < count; i++) {
        const Slot *slot = words[i].bucket;
        Key key = words[i].key;
        slot += (slot->key.low != key.low) | (slot->key.high != key.high);
        if (((slot->key.low ^ key.low) | (slot->key.high ^ key.high) | slot->overflows) || !key.high) break;
        memcpy(out, slot->ids, sizeof slot->ids);
        out += slot->count * sizeof(uint32_t);
    }
    job->ids.size = (size_t)(out - job->ids.data);
    *done = i;
    return OK;
}

static Status encode_words(Job *job, const Word *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!job->wants_spans) TRY(emit_short_words(job, words, count, &i));
        if (i < count) TRY(encode_word(job, &words[i]));
    }
    return OK;
}

/* Splitters, each for a stretch between added tokens that is not empty.
 *
 * They go a window at a time, and list its cuts with no branch on each byte, as the end of a word cannot be predicted.
 * A window has at most WINDOW cuts, and one more where the text ends. */
#define WINDOW 256
#define ENOUGH_WORDS 64

INLINE const uint8_t *window_end(const uint8_t *at, const uint8_t *end) {
    return end - at > WINDOW ? at + WINDOW : end;
}

/* The size of 's, 't, 'm, 'd, 're, 've or 'll at an apostrophe, or 0. */
static size_t contraction_size(const uint8_t *at, const uint8_t *end) {
    if (end - at >= 2 && (at[1] == 's' || at[1] == 't' || at[1] == 'm' || at[1] == 'd')) return 2;
    if (end - at < 3) return 0;
    return !memcmp(at + 1, "re", 2) || !memcmp(at + 1, "ve", 2) || !memcmp(at + 1, "ll", 2) ? 3 : 0;
}

/* Where GPT-2's first word ends: a contraction, or a run of one kind of character, which may follow one space. */
static Status find_word_end(Job *job, Text rest, const uint8_t **end) {
    const uint8_t *at = rest.start;
    if (*at == '\'') at += contraction_size(at, rest.end);
    if (at == rest.start) {
        uint8_t kind;
        at += *at == ' ' && at + 1 < rest.end;
        TRY(read_kind(job, &at, rest.end, &kind));
        TRY(skip_kind(job, &at, rest.end, kind));
        if (kind == SPACE && at < rest.end) { /* The last of several spaces is left for what follows. */
            const uint8_t *last = last_character((Text){rest.start, at});
            if (last > rest.start) at = last;
        }
    }
    *end = at;
    return OK;
}

/* In ASCII, whether a word begins at a byte follows from the shapes of three bytes: the one before, it and the next.
 * A shape is a character's kind, or one of these. */
enum Shape { NOT_ASCII = 0, BLANK = SPACE + 1, APOSTROPHE };
enum Verdict { JOINED, CUT, UNSURE };

static void learn_shapes(Memory *memory, const Entry *characters) {
    for (int byte = 0; byte < 0x80; byte++)
        memory->shapes[byte] = byte == ' ' ? BLANK : byte == '\'' ? APOSTROPHE : characters[byte].class & KIND;
    static const uint8_t kinds[8] = {0, LETTER, NUMBER, PUNCTUATION, SPACE, SPACE, PUNCTUATION};
    for (int shapes = 0; shapes < SHAPE_TRIPLES; shapes++) {
        int before = shapes >> 6, kind = kinds[shapes >> 3 & 7], after = shapes & 7;
        bool begins_run = kinds[before] != kind && before != BLANK;
        bool is_last_space = kind == SPACE && kinds[after] != SPACE;
        bool is_unsure = before == APOSTROPHE || after == NOT_ASCII;
        memory->verdicts[shapes] = is_unsure ? UNSURE : begins_run || is_last_space ? CUT : JOINED;
    }
}

/* The same ends for several words, up to an apostrophe or a character that is not ASCII. None is the text's end. */
INLINE size_t find_ascii_cuts(const Memory *memory, Text rest, const uint8_t **cuts) {
    size_t count = 0;
    const uint8_t *stop = window_end(rest.start, rest.end);
    if (size_of(rest) < 3 || (rest.start[0] | rest.start[1]) >= 0x80) return 0;
    size_t shapes = (size_t)memory->shapes[rest.start[0]] * 8 + memory->shapes[rest.start[1]];
    for (const uint8_t *at = rest.start + 1; at < stop - 1; at++) {
        shapes = shapes * 8 + memory->shapes[at[1]];
        size_t verdict = memory->verdicts[shapes % SHAPE_TRIPLES];
        if (verdict == UNSURE) break;
        cuts[count] = at;
        count += verdict;
    }
    return count;
}

/* Windows end early at each apostrophe, so words are saved up until their buckets have had time to arrive. */
static Status split_byte_level(Job *job, Text rest) {
    const uint8_t *cuts[WINDOW + 1];
    Word words[WINDOW + ENOUGH_WORDS];
    while (rest.start < rest.end) {
        size_t count = 0;
        while (count < ENOUGH_WORDS && rest.start < rest.end) {
            size_t last = find_ascii_cuts(job->memory, rest, cuts);
            TRY(find_word_end(job, (Text){last ? cuts[last - 1] : rest.start, rest.end}, &cuts[last]));
            for (size_t i = 0; i <= last; rest.start = cuts[i++])
                words[count++] = make_word(job, rest.start, cuts[i], false);
        }
        TRY(encode_words(job, words, count));
    }
    return OK;
}

/* The places in the next window where `joins` allows a cut. `*at` is past the text's start, and moves on. */
INLINE size_t find_cuts(const Rules *rules, const uint8_t **at, const uint8_t *end, const uint8_t **cuts) {
    size_t count = 0;
    const uint8_t *stop = window_end(*at, end);
    for (const uint8_t *place = *at; place < stop; place++) {
        cuts[count] = place;
        count += !rules->joins[place[-1]][*place];
    }
    if (stop == end) cuts[count++] = end;
    *at = stop;
    return count;
}

INLINE bool is_plain_space(uint8_t byte) {
    static const bool spaces[256] = {[' '] = true, ['\n'] = true, ['\t'] = true, ['\r'] = true};
    return spaces[byte];
}

/* Beside other characters than ASCII, a normalizer may change the two bytes around `at`. */
INLINE bool is_amid_ascii(const uint8_t *at, Text text) {
    return (at - text.start < 2 || at[-2] < 0x80) && (text.end - at < 2 || at[1] < 0x80);
}

/* BERT, T5 and XLM-R. `joins` cuts after white space, which is dropped, and at BERT's punctuation. */
static Status split_white_space(Job *job, Text text) {
    const Rules *rules = job->rules;
    const uint8_t *cuts[WINDOW + 1];
    Word words[WINDOW + 1];
    bool has_marks = rules->prepend != NEVER, is_marked = has_marks;
    for (const uint8_t *start = text.start, *at = start + 1; start < text.end;) {
        size_t cut_count = find_cuts(rules, &at, text.end, cuts), count = 0;
        for (size_t i = 0; i < cut_count; i++) {
            const uint8_t *cut = cuts[i], *end = cut - is_plain_space(cut[-1]);
            if (!is_amid_ascii(cut, text) && end == cut && cut < text.end && !rules->isolates_punctuation) continue;
            while (end > start && is_plain_space(end[-1])) end--;
            if (end > start) words[count++] = make_word(job, start, end, is_marked);
            is_marked = has_marks & (end < cut);
            start = cut;
        }
        TRY(encode_words(job, words, count));
    }
    return OK;
}

/* The Llama 2 kind has no words of its own, so it is cut wherever no piece could lie across. */
static Status split_metaspace(Job *job, Text text, bool is_first) {
    const Rules *rules = job->rules;
    const uint8_t *cuts[WINDOW + 1];
    Word words[WINDOW + 1];
    bool is_marked = rules->prepend == ALWAYS || (rules->prepend == FIRST && is_first);
    if (*text.start == ' ' || starts_with_mark(text.start, text.end)) is_marked = false;
    is_marked |= rules->prepend == EVEN_IF_MARKED;
    for (const uint8_t *start = text.start, *at = start + 1; start < text.end;) {
        size_t count = find_cuts(rules, &at, text.end, cuts);
        for (size_t i = 0; i < count; start = cuts[i++], is_marked = false)
            words[i] = make_word(job, start, cuts[i], is_marked);
        TRY(encode_words(job, words, count));
    }
    return OK;
}

static Status split(Job *job, Text text, bool is_first) {
    switch (job->rules->splitter) {
        case BYTE_LEVEL: return split_byte_level(job, text);
        case WHITE_SPACE: return split_white_space(job, text);
        case METASPACE: return split_metaspace(job, text, is_first);
        default: return DAMAGED;
    }
}

/* Added tokens */

/* Widen a token over the white space that it swallows, within `bounds`. */
static Status strip_around(Job *job, Text *token, uint32_t traits, Text bounds) {
    while (traits & STRIPS_LEFT && token->start > bounds.start) {
        const uint8_t *last = last_character((Text){bounds.start, token->start}), *at = last;
        uint8_t kind;
        TRY(read_kind(job, &at, token->start, &kind));
        if (kind != SPACE) break;
        if (at != token->start) return REFUSED;
        token->start = last;
    }
    return traits & STRIPS_RIGHT ? skip_kind(job, &token->end, bounds.end, SPACE) : OK;
}

/* Tokens that are matched after normalising are looked for between the others: here, if there is no normalizer. */
static Status encode_around_added(Job *job, uint32_t root, Text rest, bool is_first) {
    bool looks_further = root == ADDED && !job->rules->normalizes;
    for (; rest.start < rest.end; is_first = false) {
        Text token = rest;
        Match match = find_added(job, root, &token);
        token.end = match.end;
        if (match.id != NONE) {
            if (match.id >= job->token_count) return DAMAGED;
            uint32_t traits = job->tokens[match.id].traits;
            size_t size = size_of(token);
            TRY(strip_around(job, &token, traits, rest));
            if (traits & SINGLE_WORD || (job->wants_spans && size_of(token) != size)) return REFUSED;
        }
        Text plain = {rest.start, token.start};
        if (size_of(plain) > 0)
            TRY(looks_further ? encode_around_added(job, NORMALIZED_ADDED, plain, is_first)
                              : split(job, plain, is_first));
        if (match.id == NONE) break;
        TRY(emit(job, match.id));
        if (job->wants_spans) TRY(emit_span(job, token.start, token.end));
        rest.start = token.end;
    }
    return OK;
}

Status encode_text(Job *job, Text text) {
    Memory *memory = job->memory;
    if (memory->shapes[0] == NOT_ASCII) { /* Nothing is known yet. */
        learn_shapes(memory, job->characters);
        fill_merge_filter(memory, job->merges);
    }
    return encode_around_added(job, ADDED, text, true);
}
