/*
 * fabric-check shares a text through CUDA's fabric memory, as the ranks of a job share theirs.
 *
 *	export TEXT       prints a handle, and keeps the memory until it is ended
 *	read HANDLE       prints the text
 *	import HANDLE     prints the text, and then a CUDA error as soon as the import has ended
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { FABRIC = 8, SIZE = 2 << 20, HANDLE_SIZE = 64 };

typedef unsigned long long u64;

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemCreate(u64 *handle, size_t size, const void *properties, u64 flags);
int cuMemAddressReserve(u64 *address, size_t size, size_t alignment, u64 hint, u64 flags);
int cuMemMap(u64 address, size_t size, size_t offset, u64 handle, u64 flags);
int cuMemcpyHtoD_v2(u64 memory, const void *host, size_t size);
int cuMemcpyDtoH_v2(void *host, u64 memory, size_t size);
int cuMemExportToShareableHandle(char *shared, u64 handle, int type, u64 flags);
int cuMemImportFromShareableHandle(u64 *handle, const char *shared, int type);

static int run(const char *command, char text[HANDLE_SIZE])
{
	int status, exports = !strcmp(command, "export");
	u64 handle, address;
	void *context;

	if ((status = cuInit(0)) || (status = cuDevicePrimaryCtxRetain(&context, 0)) || (status = cuCtxSetCurrent(context)) ||
	    (status = exports ? cuMemCreate(&handle, SIZE, NULL, 0) : cuMemImportFromShareableHandle(&handle, text, FABRIC)) ||
	    (status = cuMemAddressReserve(&address, SIZE, 0, 0, 0)) || (status = cuMemMap(address, SIZE, 0, handle, 0)) ||
	    (status = exports ? cuMemcpyHtoD_v2(address, text, HANDLE_SIZE) : cuMemcpyDtoH_v2(text, address, HANDLE_SIZE)) ||
	    (exports && (status = cuMemExportToShareableHandle(text, handle, FABRIC, 0))))
		return status;
	puts(text);
	fflush(stdout);
	while (strcmp(command, "read") && !(status = cuCtxSynchronize()))
		sleep(1);
	return status;
}

int main(int argc, char **argv)
{
	char text[HANDLE_SIZE] = "";

	if (argc != 3 || strlen(argv[2]) >= sizeof text) {
		fputs("usage: fabric-check export TEXT | read HANDLE | import HANDLE\n", stderr);
		return 2;
	}
	int status = run(argv[1], strcpy(text, argv[2]));
	if (status)
		printf("CUDA error %d\n", status);
	return !!status;
}
