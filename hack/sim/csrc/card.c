/* Reading and changing a card's run-time state. */
#include "sim.h"

void read_card(int gpu, struct card *card)
{
	char file[32];

	snprintf(file, sizeof file, "cards/gpu%d", gpu);
	if (read_file(file, card, sizeof *card) != sizeof *card)
		memset(card, 0, sizeof *card);
	card->gpu = gpu;
	snprintf(card->file, sizeof card->file, "gpu%d", gpu);
	if (!card->switched) {
		card->mig = number(card->file, "mig", -1);
		card->minor = number(card->file, "minor", 0);
	}
	if (!card->requested)
		card->pending = card->mig;
}

/* edit_card returns a lock for finish_edit. */
int edit_card(int gpu, struct card *card)
{
	int lock = lock_state();

	read_card(gpu, card);
	return lock;
}

/* Wherever the caller is killed, an instance that exists has its files in /proc. */
static int save(const struct card *card)
{
	char file[32];
	struct card was;

	read_card(card->gpu, &was);
	snprintf(file, sizeof file, "cards/gpu%d", card->gpu);
	TRY(add_to_proc(&was, card));
	TRY(write_file(file, card, sizeof *card));
	remove_from_proc(&was, card);
	return NVML_SUCCESS;
}

/* finish_edit keeps the changes unless status is an error. */
int finish_edit(int lock, const struct card *card, int status)
{
	if (!status)
		status = save(card);
	unlock_state(lock);
	return status;
}
