"""Loops that carry state or stop early. Each takes what `arguments` gives."""

import torch
import torch.nn.functional as F

STEPS, WIDTH = 7, 4
PROGRAMS = {}


def arguments(lengths=(3, 7, 1, 5, 2, 7), dtype=torch.float32, device="cpu", width=WIDTH, steps=STEPS):
    generator = torch.Generator().manual_seed(len(lengths))
    x, weight = (torch.randn(shape, generator=generator) for shape in ((len(lengths), steps, width), (width, width)))
    tokens = torch.randint(WIDTH, (len(lengths), steps), generator=generator)
    return x.to(device, dtype), torch.tensor(lengths, device=device), tokens.to(device), (weight / 2).to(device, dtype)


def program(function):
    return PROGRAMS.setdefault(function.__name__, function)


def for_each_row(encode):
    """`encode` is given a row's items, its tokens and the weight."""

    def function(x, lengths, tokens, weight):
        return torch.stack([encode(x[i, :n], tokens[i, :n], weight) for i, n in enumerate(lengths.tolist())])

    return PROGRAMS.setdefault(encode.__name__, function)


@for_each_row
def plain_rnn(row, tokens, weight):
    state = row.new_zeros(row.shape[1])
    for item in row:
        state = torch.tanh(item + state @ weight)
    return state


@for_each_row
def two_layers(row, tokens, weight):
    low = high = row.new_ones(row.shape[1])
    for item in row:
        low = torch.tanh(F.linear(torch.cat([item, low]), weight.repeat(1, 2)))
        high = F.layer_norm(high + weight @ low, high.shape)
    return low + high


@for_each_row
def gates_in_one_product(row, tokens, weight):
    state, both = row[0], torch.cat([weight, weight.T], 1)
    for item in row[1:]:
        keep, new = (state @ both).chunk(2)
        state = keep.sigmoid() * state + (new + item).tanh()
    return state


@for_each_row
def matrix_state(row, tokens, weight):
    memory, total = torch.zeros_like(weight), 0
    for item in row:
        memory = 0.5 * memory @ weight + torch.outer(item, item)
        total = total + memory @ item
    return total


@for_each_row
def swaps(row, tokens, weight):
    first, second = row.new_zeros(row.shape[1]), row.new_ones(row.shape[1])
    for item in row:
        first, second = second, first * item + 0.5 * second
    return first


@for_each_row
def reversed_items(row, tokens, weight):
    state = row.new_zeros(row.shape[1])
    for item in reversed(row):
        state = 0.5 * state + item
    return state


@for_each_row
def counted_while(row, tokens, weight):
    t, state = 0, row.new_zeros(row.shape[1])
    while t < len(row):
        state = torch.sin(state) + row[t]
        t += 1
    return state * t


@for_each_row
def resets(row, tokens, weight):
    state, states = row.new_zeros(row.shape[1]), []
    for item, token in zip(row, tokens):
        if token == 0:
            state = torch.zeros_like(state)
        state = (state @ weight).tanh() + item
        states.append(state)
    return torch.stack(states).mean(0)


@for_each_row
def branches_on_the_state(row, tokens, weight):
    state = row[0]
    for item in row[1:]:
        state = state @ weight if state.sum() > 0 else state * 0.5 + item
    return state


@for_each_row
def viterbi(row, tokens, weight):
    score = row[0]
    for item in row[1:]:
        score = (score[:, None] + weight).max(0).values + item
    return score.max()


@for_each_row
def viterbi_path(row, tokens, weight):
    score, pointers = row[0], []
    for item in row:
        score, best = (score[:, None] + weight).max(0)
        score = score + item
        pointers.append(best)
    tag, total = score.argmax(), 0
    for best in reversed(pointers):
        tag = best[tag]
        total = total + tag
    return total


@for_each_row
def crf_partition(row, tokens, weight):
    alpha = row[0]
    for t in range(1, len(row)):
        alpha = torch.logsumexp(alpha[:, None] + weight, 0) + row[t]
    return alpha.logsumexp(0)


@for_each_row
def hidden_markov(row, tokens, weight):
    belief, likelihood = row.new_full((row.shape[1],), 0.25), row.new_zeros(())
    for token in tokens:
        belief = (belief @ weight.softmax(1)) * weight[token].exp()
        likelihood = likelihood + belief.sum().log()
        belief = belief / belief.sum()
    return likelihood


@for_each_row
def automaton(row, tokens, weight):
    table, state = weight.argsort(1), 0
    for token in tokens.tolist():
        state = int(table[state, token])
    return row[0, state]


@for_each_row
def rolling_hash(row, tokens, weight):
    code = 7
    for token in tokens.tolist():
        code = (code * 31 + token) % 1009
    return row[0] * code


@for_each_row
def longest_run(row, tokens, weight):
    run = longest = 0
    for t in range(len(tokens)):
        run = run + 1 if tokens[t] > 0 else 0
        longest = max(longest, run)
    return row[0] * longest


@for_each_row
def best_sum_of_a_stretch(row, tokens, weight):
    best = current = row[0, 0]
    for t in range(1, len(row)):
        current = torch.maximum(row[t, 0], current + row[t, 0])
        best = torch.maximum(best, current)
    return best


@for_each_row
def place_of_the_best(row, tokens, weight):
    best, place = float("-inf"), 0
    for t, score in enumerate(row[:, 0].tolist()):
        if score > best:
            best, place = score, t
    return row[place]


@for_each_row
def attends_to_its_row(row, tokens, weight):
    state = row.new_zeros(row.shape[1])
    for item in row:
        state = ((row @ state).softmax(0) @ row + item).tanh()
    return state


@for_each_row
def many_fixed_steps(row, tokens, weight):
    state = row.mean(0)
    for _ in range(40):
        state = torch.tanh(state @ weight * 0.3 + row[0])
    return state


@for_each_row
def returns_early(row, tokens, weight):
    for t in range(len(row)):
        if tokens[t] == 0:
            return row[:t].sum(0)
    return row.sum(0) * 2


@for_each_row
def returns_in_two_ways(row, tokens, weight):
    state = row.new_zeros(row.shape[1])
    for item, token in zip(row, tokens):
        if token == 0:
            return state
        state = 0.5 * state + item
        if state[0] > 1:
            return -item
    return state.exp()


@for_each_row
def breaks_or_else(row, tokens, weight):
    for t in range(len(row)):
        if tokens[t] == 1:
            found = row[t]
            break
    else:
        found = weight[0]
    return found


@for_each_row
def notes_where_it_breaks(row, tokens, weight):
    found = -1
    for t, token in enumerate(tokens.tolist()):
        if token == 2:
            found = t
            break
    return row[found]


@for_each_row
def breaks_and_continues(row, tokens, weight):
    total = row.new_zeros(row.shape[1])
    for item, token in zip(row, tokens):
        if token == 1:
            continue
        if token == 0:
            break
        total = total + item
    return total


@for_each_row
def searches_with_while(row, tokens, weight):
    t = 0
    while t < len(tokens) and tokens[t] != 0:
        t += 1
    return row[:t].sum(0)


@for_each_row
def breaks_from_while(row, tokens, weight):
    t, total = 0, 0.0
    while t < len(row):
        total = total + row[t].abs().sum()
        if total > 6:
            break
        t += 1
    return total * t


@for_each_row
def until_it_converges(row, tokens, weight):
    state = row.mean(0)
    for _ in range(50):
        new = torch.tanh(state @ weight * 0.2 + row[0])
        if (new - state).abs().max() < 1e-2:
            break
        state = new
    return state


@for_each_row
def greedy_decoding(row, tokens, weight):
    state, chosen = row[0], []
    for _ in range(6):
        token = (state @ weight).argmax()
        chosen.append(token)
        if token == 0:
            break
        state = torch.tanh(state + weight[token] - 0.3)
    return torch.stack(chosen).sum() * state


@program
def discounted_returns(x, lengths, tokens, weight):
    returns = torch.zeros_like(x[..., 0])
    for i in range(len(x)):
        running = 0.0
        for t in reversed(range(lengths[i])):
            running = x[i, t, 0] + 0.9 * running * (tokens[i, t] != 0)
            returns[i, t] = running
    return returns


@program
def appends_each_state(x, lengths, tokens, weight):
    states = []
    for whole, n in zip(x, lengths):
        state = weight[0]
        for item in whole[:n]:
            states.append(state)
            state = state * item.sigmoid() + weight[1]
    return torch.stack(states)


@program
def reads_the_place_before(x, lengths, tokens, weight):
    out = x.clone()
    for i in range(len(x)):
        for t in range(1, lengths[i]):
            out[i, t] = out[i, t - 1].detach() * 0.5 + out[i, t]
    return out


@program
def fills_a_table(x, lengths, tokens, weight):
    distances = []
    for i, n in enumerate(lengths.tolist()):
        table = x.new_zeros(x.shape[1] + 1, x.shape[1] + 1)
        for a in range(1, n + 1):
            for b in range(1, n + 1):
                nearest = torch.minimum(table[a - 1, b] + 1, table[a, b - 1] + 1)
                table[a, b] = torch.minimum(nearest, table[a - 1, b - 1] + (x[i, a - 1] - x[0, b - 1]).abs().sum())
        distances.append(table[n, n].clone())
    return torch.stack(distances)


@program
def moves_a_cursor(x, lengths, tokens, weight):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        cursor = 0
        for t in range(lengths[i]):
            if tokens[i, t] > 0:
                out[i, cursor] = x[i, t]
                cursor += 1
    return out


@program
def drops_repeats(x, lengths, tokens, weight):
    out = torch.full_like(tokens, -1)
    for i in range(len(x)):
        cursor, last = 0, -1
        for token in tokens[i, : lengths[i]].tolist():
            if token != last and cursor < 3:
                out[i, cursor] = token
                cursor += 1
                last = token
    return out


@program
def stops_at_a_token(x, lengths, tokens, weight):
    totals = x.new_zeros(len(x))
    for i in range(len(x)):
        for t in range(tokens.shape[1]):
            totals[i] += x[i, t, tokens[i, t]]
            if tokens[i, t] == 0:
                break
    return totals


@program
def from_row_to_row(x, lengths, tokens, weight):
    state, states = x.new_zeros(x.shape[2]), []
    for i, n in enumerate(lengths.tolist()):
        state = torch.tanh(state @ weight + x[i, :n].sum(0))
        states.append(state)
    return torch.stack(states)


@program
def weighs_items_by_the_state(x, lengths, tokens, weight):
    state = weight[0]
    for i, n in enumerate(lengths.tolist()):
        state = (x[i, :n] * state).tanh().sum(0) + 0.5
    return state


@program
def reads_an_earlier_row(x, lengths, tokens, weight):
    out = x.new_zeros(len(x) + 1, x.shape[2])
    for i, n in enumerate(lengths.tolist()):
        out[i + 1] = 0.5 * out[i] + x[i, :n].sum(0)
    return out


@program
def updates_a_memory(x, lengths, tokens, weight):
    memory = weight.clone()
    for i, n in enumerate(lengths.tolist()):
        memory[tokens[i, 0]] = 0.9 * memory[tokens[i, 0]] + x[i, :n].sum(0)
    return memory


@program
def stops_at_a_budget(x, lengths, tokens, weight):
    used, kept = 0, []
    for i, n in enumerate(lengths.tolist()):
        kept.append(x[i, :n].sum(0))
        used += n
        if used > 10:
            break
    return torch.stack(kept)


@program
def reads_the_last_of_a_list(x, lengths, tokens, weight):
    states = [weight[0]]
    for i, n in enumerate(lengths.tolist()):
        states.append(torch.tanh(states[-1] + x[i, :n].sum(0)))
    return torch.stack(states)


@for_each_row
def changes_its_state_in_place(row, tokens, weight):
    state = row[0].clone()
    for x in row:
        state.mul_(0.9).add_(x, alpha=0.1)
    return state


@for_each_row
def longest_common_subsequence(row, tokens, weight):
    n = len(row)
    table = torch.zeros(n + 1, n + 1, dtype=torch.long)
    for a in range(n):
        for b in range(n):
            if tokens[a] == tokens[n - 1 - b]:
                table[a + 1, b + 1] = table[a, b] + 1
            else:
                table[a + 1, b + 1] = torch.maximum(table[a, b + 1], table[a + 1, b])
    return table[-1, -1]


@for_each_row
def fills_a_trellis(row, tokens, weight):
    n = len(row)
    trellis = row.new_zeros(n, 4)
    trellis[0] = row[0]
    for t in range(1, n):
        trellis[t] = row[t] + (trellis[t - 1][:, None] + weight).max(0).values
    return trellis[-1].max()


@for_each_row
def kalman_filter(row, tokens, weight):
    mean, p = 0.0, 1.0
    for z in row[:, 0]:
        p = p + 0.1
        k = p / (p + 0.5)
        mean = mean + k * (z - mean)
        p = (1 - k) * p
    return mean * p


@for_each_row
def python_floats(row, tokens, weight):
    mean = 0.0
    out = []
    for z in row[:, 0].tolist():
        mean = 0.9 * mean + 0.1 * z
        out.append(mean)
    return torch.tensor(out).sum()


@for_each_row
def inserts_at_the_front(row, tokens, weight):
    running = 0
    out = []
    for r in reversed(row[:, 0]):
        running = r + 0.9 * running
        out.insert(0, running)
    return (torch.stack(out) * torch.arange(len(row))).sum()


@for_each_row
def reverses_afterwards(row, tokens, weight):
    running = 0
    out = []
    for r in row[:, 0].flip(0):
        running = r + 0.9 * running
        out.append(running)
    out.reverse()
    return (torch.stack(out) * torch.arange(len(row))).sum()


@for_each_row
def counts_down(row, tokens, weight):
    t = len(row) - 1
    running = row.new_zeros(4)
    while t >= 0:
        running = running * 0.5 + row[t]
        t -= 1
    return running


@for_each_row
def starts_as_none(row, tokens, weight):
    average = None
    for x in row:
        average = x if average is None else 0.9 * average + 0.1 * x
    return average


@for_each_row
def carries_a_flag(row, tokens, weight):
    inside = False
    total = row.new_zeros(4)
    for x, k in zip(row, tokens.tolist()):
        if k == 0:
            inside = not inside
        elif inside:
            total = total + x
    return total


@for_each_row
def alpha_compositing(row, tokens, weight):
    p = 1.0
    total = 0.0
    for x in row:
        a = x[0].sigmoid()
        total = total + p * a * x
        p = p * (1 - a)
    return total


@for_each_row
def state_for_each_layer(row, tokens, weight):
    state = [row.new_zeros(4)] * 2
    memory = [row.new_ones(4) for _ in range(2)]
    for x in row:
        for k in range(2):
            state[k], memory[k] = torch.tanh(x + state[k] @ weight) * memory[k], memory[k] * 0.5 + state[k]
            x = state[k]
    return torch.stack(state) + memory[0]


@for_each_row
def returns_a_place(row, tokens, weight):
    def find(tokens):
        for t, k in enumerate(tokens):
            if k == 0:
                return t
        return -1

    return row[find(tokens)]


@for_each_row
def uses_the_index_after_a_break(row, tokens, weight):
    for t in range(len(row)):
        if tokens[t] == 0:
            break
    return row[: t + 1].mean(0)


@for_each_row
def raises_if_it_finds_none(row, tokens, weight):
    for t in range(len(row)):
        if tokens[t] >= 0:
            return row[t]
    raise ValueError("x")


@for_each_row
def state_without_gradient(row, tokens, weight):
    state = row.new_zeros(4)
    total = 0
    for x in row:
        with torch.no_grad():
            state = 0.5 * state + x
        total = total + state * x
    return total


@for_each_row
def knapsack(row, tokens, weight):
    best = row.new_zeros(9)
    for x, k in zip(row, tokens.tolist()):
        new = best.clone()
        new[k:] = torch.maximum(best[k:], best[: 9 - k] + x[0])
        best = new
    return best


@program
def one_state_through_all_rows(x, lengths, tokens, weight):
    state = x.new_zeros(4)
    out = []
    for i, n in enumerate(lengths.tolist()):
        for item in x[i, :n]:
            state = torch.tanh(state @ weight + item)
        out.append(state)
    return torch.stack(out)


@program
def one_number_through_all_rows(x, lengths, tokens, weight):
    mean = 0.0
    out = torch.zeros_like(x[..., 0])
    for i in range(len(x)):
        k = 1.0
        for t in range(lengths[i] - 2):
            mean = 0.9 * mean + k * x[i, t, 0]
            k = k * 0.5
            out[i, t] = mean
    return out, mean


@program
def one_cursor_for_all_rows(x, lengths, tokens, weight):
    out = x.new_zeros(x.shape[0] * x.shape[1], 4)
    cursor = 0
    for i in range(len(x)):
        for t in range(lengths[i]):
            if tokens[i, t] > 0:
                out[cursor] = x[i, t]
                cursor += 1
    return out, cursor


@program
def best_row(x, lengths, tokens, weight):
    best, at = -1e9, -1
    for i, n in enumerate(lengths.tolist()):
        total = x[i, :n].sum().item()
        if total > best:
            best, at = total, i
    return at, best


@program
def reads_its_parent(x, lengths, tokens, weight):
    state = torch.zeros_like(x[:, 0])
    for i in range(len(x)):
        state[i] = x[i, : lengths[i]].sum(0) + 0.5 * state[tokens[i, 0] % (i + 1)]
    return state


@program
def packs_bins(x, lengths, tokens, weight):
    used = 0
    b = 0
    out = []
    for n in lengths.tolist():
        if used + n > 9:
            b += 1
            used = 0
        used += n
        out.append(b)
    return torch.tensor(out)


@program
def stops_among_pieces(x, lengths, tokens, weight):
    items = x.flatten(0, 1)[: int(lengths.sum())]
    out = []
    for row in items.split(lengths.tolist()):
        if len(row) == 1:
            break
        out.append(row * 2)
    return torch.cat(out)


@program
def returns_of_python_floats(x, lengths, tokens, weight):
    results = []
    for i, n in enumerate(lengths.tolist()):
        running = 0
        out = []
        for r in x[i, :n, 0].tolist()[::-1]:
            running = r + 0.9 * running
            out.insert(0, running)
        results.append(torch.tensor(out))
    return results


@program
def suppresses_later_items(x, lengths, tokens, weight):
    keep = torch.ones_like(tokens, dtype=torch.bool)
    for i in range(len(x)):
        for t in range(lengths[i]):
            if keep[i, t]:
                keep[i, t + 1 :] &= (x[i, t + 1 :, 0] - x[i, t, 0]).abs() > 0.5
    return keep


@program
def adds_the_place_before(x, lengths, tokens, weight):
    for i in range(len(x)):
        for t in range(1, lengths[i]):
            x[i, t] += x[i, t - 1]
    return x.sum(1)


@for_each_row
def fills_a_list_backwards(row, tokens, weight):
    running, returns = 0, [0] * len(row)
    for t in reversed(range(len(row))):
        returns[t] = running = row[t, 0] + 0.9 * running
    return torch.stack(returns) @ row


@program
def traces_a_path_back(x, lengths, tokens, weight):
    paths = []
    for i, n in enumerate(lengths.tolist()):
        path = [tag := int(tokens[i, 0])]
        for scores in reversed(x[i, :n]):
            path.insert(0, tag := int((scores + weight[tag]).argmax()))
        paths.append(path)
    return paths
