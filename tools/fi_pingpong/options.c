/* The command line. */

#include <ctype.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pingpong.h"

static const char usage[] =
    "Usage: fi_pingpong [OPTION]...          start the server\n"
    "       fi_pingpong [OPTION]... SERVER   connect to it\n\n"
    "Both sides need the same -e, -I, -m, -p and -S.\n\n"
    "  -B PORT      this side's control port (server: 47592, client: any)\n"
    "  -P PORT      the server's control port (47592)\n"
    "  -6           use IPv6\n"
    "  -p PROVIDER  provider name\n"
    "  -f FABRIC    fabric name\n"
    "  -d DOMAIN    domain name\n"
    "  -s ADDRESS   this side's address\n"
    "  -e TYPE      dgram, rdm or msg (dgram, or rdm if the provider has no dgram)\n"
    "  -m MODE      msg or tagged (msg)\n"
    "  -I COUNT     round trips for each size (10)\n"
    "  -S SIZE      bytes in a message, with an optional k, m or g; or all (all)\n"
    "  -c           check the data\n"
    "  -v           show the fabric's attributes\n"
    "  -h           show this help\n";

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("fi_pingpong: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

static size_t parse_number(int option, const char *text, size_t least, size_t most)
{
    static const char units[] = "kmg";
    char *end;
    unsigned long long number = strtoull(text, &end, strncmp(text, "0x", 2) ? 10 : 16);
    const char *unit = *end ? strchr(units, tolower((unsigned char)*end)) : NULL;
    unsigned shift = unit ? 10 * (unsigned)(unit - units + 1) : 0;
    if (!isdigit((unsigned char)*text) || end[unit != NULL] || number > most >> shift ||
        number << shift < least)
        fail("-%c needs a number from %zu to %zu, not '%s'", option, least, most, text);
    return number << shift;
}

static const char *parse_port(int option, const char *text)
{
    if (text[strspn(text, "0123456789")])
        fail("-%c needs a port number, not '%s'", option, text);
    parse_number(option, text, 1, UINT16_MAX);
    return text;
}

static enum fi_ep_type parse_type(const char *text)
{
    if (!strcasecmp(text, "dgram"))
        return FI_EP_DGRAM;
    if (!strcasecmp(text, "rdm"))
        return FI_EP_RDM;
    if (!strcasecmp(text, "msg"))
        return FI_EP_MSG;
    fail("-e needs dgram, rdm or msg, not '%s'", text);
}

static bool parse_is_tagged(const char *text)
{
    if (strcasecmp(text, "msg") && strcasecmp(text, "tagged"))
        fail("-m needs msg or tagged, not '%s'", text);
    return !strcasecmp(text, "tagged");
}

struct options parse_options(int argc, char **argv)
{
    static const struct option long_options[] = {{"help", no_argument, NULL, 'h'}, {0}};
    static const char default_port[] = "47592";
    struct options options = {.server_port = default_port, .size = ALL_SIZES, .iterations = 10};
    int option;
    while ((option = getopt_long(argc, argv, "B:P:6p:f:d:s:e:m:I:S:cvh", long_options, NULL)) > 0) {
        switch (option) {
        case 'B': options.bind_port = parse_port(option, optarg); break;
        case 'P': options.server_port = parse_port(option, optarg); break;
        case '6': options.ipv6 = true; break;
        case 'p': options.provider = optarg; break;
        case 'f': options.fabric = optarg; break;
        case 'd': options.domain = optarg; break;
        case 's': options.source = optarg; break;
        case 'e': options.type = parse_type(optarg); break;
        case 'm': options.tagged = parse_is_tagged(optarg); break;
        case 'I': options.iterations = parse_number(option, optarg, 1, UINT32_MAX); break;
        case 'S':
            options.size = strcasecmp(optarg, "all") ? parse_number(option, optarg, 0, 1ull << 40)
                                                     : ALL_SIZES;
            break;
        case 'c': options.check = true; break;
        case 'v': options.verbose = true; break;
        case 'h': fputs(usage, stdout); exit(EXIT_SUCCESS);
        default: fputs(usage, stderr); exit(EXIT_FAILURE);
        }
    }
    if (argc - optind > 1)
        fail("unexpected argument '%s'", argv[optind + 1]);
    options.server = argv[optind];
    if (!options.server && !options.bind_port)
        options.bind_port = default_port;
    return options;
}
