/*
 * CUDA's fabric memory. An export has the text that its memory began with at that moment, and an
 * import is a copy of that. cuCtxSynchronize tells whether the imports have ended.
 */
#include "imex.h"

#include <sys/mman.h>

enum { CUDA_ERROR_OUT_OF_MEMORY = 2, MAX_ALLOCATIONS = 16 };

static struct allocation {
	int used, channel, connection;
	char *address, imported[EXPORT_SIZE], text[LINE_SIZE];
} allocations[MAX_ALLOCATIONS];

/* The kernel takes the lowest channel that the process can open. */
static int allocate(unsigned long long *handle)
{
	char clique[UUID_SIZE], path[PATH_MAX];
	int channel = lowest_channel();

	if (!text("gpu0", "clique", clique, sizeof clique))
		return CUDA_ERROR_NOT_SUPPORTED;
	if (channel < 0)
		return CUDA_ERROR_NOT_PERMITTED;
	state_path(KERNEL_SOCKET, path);
	EACH(slot, allocations)
		if (!slot->used) {
			*slot = (struct allocation){.channel = channel, .connection = unix_socket(path, 0)};
			*handle = (unsigned long long)slot;
			return (slot->used = slot->connection >= 0) ? 0 : CUDA_ERROR_SYSTEM_NOT_READY;
		}
	return CUDA_ERROR_OUT_OF_MEMORY;
}

int cuMemCreate(unsigned long long *handle, size_t size, const void *properties, unsigned long long flags)
{
	(void)size, (void)properties, (void)flags;
	return allocate(handle);
}

int cuMemAddressReserve(unsigned long long *address, size_t size, size_t alignment, unsigned long long hint, unsigned long long flags)
{
	(void)alignment, (void)hint, (void)flags;
	*address = (unsigned long long)mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return (void *)*address == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}

int cuMemMap(unsigned long long address, size_t size, size_t offset, unsigned long long handle, unsigned long long flags)
{
	struct allocation *mapped = (struct allocation *)handle;

	(void)offset, (void)flags;
	snprintf(mapped->address = (char *)address, size, "%s", mapped->text);
	return 0;
}

int cuMemcpyHtoD_v2(unsigned long long memory, const void *host, size_t size)
{
	memcpy((void *)memory, host, size);
	return 0;
}

int cuMemExportToShareableHandle(char shared[EXPORT_SIZE], unsigned long long handle, int type, unsigned long long flags)
{
	struct allocation *own = (struct allocation *)handle;
	char reply[LINE_SIZE] = "";
	int status = ask_imex(own->connection, reply, "export %d %.63s\n", own->channel, own->address ? own->address : "");

	(void)type, (void)flags;
	snprintf(shared, EXPORT_SIZE, "%.63s", reply);
	return status < 0 ? CUDA_ERROR_SYSTEM_NOT_READY : status;
}

static int read_import(struct allocation *import)
{
	return ask_imex(import->connection, import->text, "import %d %s\n", import->channel, import->imported);
}

int cuMemImportFromShareableHandle(unsigned long long *handle, const char shared[EXPORT_SIZE], int type)
{
	(void)type;
	TRY(allocate(handle));
	struct allocation *import = (struct allocation *)*handle;
	snprintf(import->imported, EXPORT_SIZE, "%.63s", shared);
	int status = read_import(import);
	if (status)
		import->used = 0, close(import->connection);
	return status < 0 ? CUDA_ERROR_SYSTEM_NOT_READY : status;
}

/* An import outlasts a peer that cannot be reached, but not a restart of either daemon. */
int check_imports(void)
{
	EACH(import, allocations) {
		int status = import->used && *import->imported ? read_import(import) : 0;
		if (status && status != CUDA_ERROR_SYSTEM_NOT_READY)
			return CUDA_ERROR_ILLEGAL_ADDRESS;
	}
	return 0;
}
