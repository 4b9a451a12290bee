/* The measurement and its report. */

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "pingpong.h"

static const size_t default_sizes[] = {64, 256, 1024, 4096, 65536, 1048576};
enum { DEFAULT_SIZE_COUNT = sizeof(default_sizes) / sizeof(*default_sizes) };

/* What each side tells the other before it starts. */
struct plan {
    char options[128];
    size_t max_size;
    char wants_check;
};

/* Fails unless both sides mean to run the same test. Returns what they will both do. */
static struct plan agree(const struct endpoint *endpoint)
{
    const struct options *options = endpoint->options;
    const struct fi_info *info = endpoint->info;
    struct plan ours = {0}, theirs;
    char size[24] = "all";
    if (options->size != ALL_SIZES)
        snprintf(size, sizeof(size), "%zu", options->size);
    snprintf(ours.options, sizeof(ours.options), "-p %s -e %s -m %s -I %zu -S %s",
             info->fabric_attr->prov_name, fi_tostr(&info->ep_attr->type, FI_TYPE_EP_TYPE),
             options->tagged ? "tagged" : "msg", options->iterations, size);
    ours.max_size = info->ep_attr->max_msg_size;
    ours.wants_check = options->check;

    control_send(endpoint->control, &ours, sizeof(ours));
    control_receive(endpoint->control, &theirs, sizeof(theirs));
    theirs.options[sizeof(theirs.options) - 1] = '\0';
    if (strcmp(ours.options, theirs.options))
        fail("the two sides differ: here %s, there %s", ours.options, theirs.options);
    if (theirs.max_size < ours.max_size)
        ours.max_size = theirs.max_size;
    ours.wants_check |= theirs.wants_check;
    return ours;
}

/* Differs from message to message, and does not repeat at a power of two. */
static unsigned char pattern(size_t message, size_t offset)
{
    return (unsigned char)(message * 31 + offset % 251);
}

/* Sends or receives message number `message`. The client sends the even ones. */
static void pass_message(struct endpoint *endpoint, size_t message, size_t size, bool check)
{
    if ((message % 2 == 0) == (endpoint->options->server != NULL)) {
        for (size_t i = 0; check && i < size; i++)
            endpoint->outgoing[i] = pattern(message, i);
        send_message(endpoint, size);
        return;
    }
    size_t received = await_receive(endpoint);
    if (received != size)
        fail("received %zu bytes in place of %zu", received, size);
    for (size_t i = 0; check && i < size; i++)
        if (endpoint->incoming[i] != pattern(message, i))
            fail("byte %zu of a %zu-byte message is wrong", i, size);
    post_receive(endpoint);
}

/* Prints a column such as 64, 1.2k or 20m. */
static void print_scaled(int width, double value, double base)
{
    static const char *const units[] = {"", "k", "m", "g"};
    size_t unit = 0;
    for (; value >= base && unit < 3; unit++)
        value /= base;
    char text[32];
    bool has_fraction = value < 10 && value != (int)value;
    snprintf(text, sizeof(text), "%.*f%s", has_fraction, value, units[unit]);
    printf("%-*s ", width, text);
}

static void measure(struct endpoint *endpoint, size_t size, bool check)
{
    size_t messages = 2 * endpoint->options->iterations;
    /* An untimed round, so that setting up the connection is not measured. */
    pass_message(endpoint, 0, size, check);
    pass_message(endpoint, 1, size, check);
    double start = seconds_now();
    for (size_t message = 2; message < messages + 2; message++)
        pass_message(endpoint, message, size, check);
    double seconds = seconds_now() - start;
    keep_in_step(endpoint);

    double total = (double)size * (double)messages;
    print_scaled(7, (double)size, 1024);
    print_scaled(7, (double)messages / 2, 1000);
    putchar('=');
    print_scaled(7, (double)messages / 2, 1000);
    print_scaled(7, total, 1024);
    printf("%8.2fs %9.2f %10.2f %10.2f\n", seconds, total / seconds / 1e6,
           seconds * 1e6 / (double)messages, (double)messages / seconds / 1e6);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    struct options options = parse_options(argc, argv);
    struct endpoint endpoint = {.options = &options, .control = control_open(&options)};
    endpoint_choose(&endpoint);
    if (options.verbose)
        fputs(fi_tostr(endpoint.info, FI_TYPE_INFO), stderr);
    struct plan plan = agree(&endpoint);

    const size_t *sizes = options.size == ALL_SIZES ? default_sizes : &options.size;
    size_t count = options.size == ALL_SIZES ? DEFAULT_SIZE_COUNT : 1;
    while (count && sizes[count - 1] > plan.max_size)
        count--;
    if (!count)
        fail("%zu bytes is over the endpoint's limit of %zu", sizes[0], plan.max_size);

    endpoint_connect(&endpoint, sizes[count - 1]);
    keep_in_step(&endpoint);
    puts("bytes   #sent   #ack     total        time    MB/sec  usec/xfer Mxfers/sec");
    for (size_t i = 0; i < count; i++)
        measure(&endpoint, sizes[i], plan.wants_check);
    endpoint_close(&endpoint);
    close(endpoint.control);
    return 0;
}
