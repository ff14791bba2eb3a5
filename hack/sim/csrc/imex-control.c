/* A stand-in for nvidia-imex-ctl. It has only -q, over a Unix socket. */
#include "imex.h"

int main(int argc, char **argv)
{
	char path[PATH_MAX] = "", reply[LINE_SIZE];
	int queries = 0;

	for (int i = 1; i < argc; i++)
		if (!strcmp(argv[i], "-q"))
			queries = 1;
		else if (!strncmp(argv[i], "--u=", 4))
			snprintf(path, sizeof path, "%s", argv[i] + 4);
		else if (strcmp(argv[i], "-c") || ++i == argc || !setting(argv[i], "IMEX_CMD_UNIX_DOMAIN_PATH", "", path))
			return !!fputs("usage: nvidia-imex-ctl -q --u=SOCKET | -c CONFIG -q\n", stderr);
	int connection = queries ? unix_socket(path, 0) : -1;
	if (connection < 0 || ask_imex(connection, reply, "status\n"))
		return !!puts("Failed to connect to the IMEX command service");
	puts(reply);
	return 0;
}
