package auditquery

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/flate"
	"container/heap"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

const (
	batchSize = 4 << 20
	// packedSize is enough for a node's own log, which is read in a pod that has nowhere to write.
	packedSize = 16 << 20
	// mergeWidth is how many batches of the temporary file are open at once.
	mergeWidth = 64
	// itemSize is about what an item takes beside its Data.
	itemSize = 128
)

// item is what a sorter sorts, by all but its Data.
type item struct {
	Time time.Time
	Name string
	Seq  uint64
	Data []byte
}

func (a item) compare(b item) int {
	return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Seq, b.Seq))
}

// sorter is an external merge sort. Sorted batches are compressed and kept in
// memory, until they outgrow it and all move to a temporary file.
type sorter struct {
	batchRoom, packedRoom int

	batch     []item
	batchUsed int
	packer    *flate.Writer
	packed    []io.Reader
	file      *os.File
}

func newSorter() *sorter { return &sorter{batchRoom: batchSize, packedRoom: packedSize} }

// add keeps the item's Data.
func (s *sorter) add(it item) error {
	s.batch = append(s.batch, it)
	if s.batchUsed += itemSize + len(it.Data); s.batchUsed < s.batchRoom {
		return nil
	}
	return s.packBatch()
}

func (s *sorter) packBatch() error {
	slices.SortFunc(s.batch, item.compare)
	var packed bytes.Buffer
	err := s.pack(&packed, func(visit func(item) error) error {
		for _, it := range s.batch {
			if err := visit(it); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	clear(s.batch)
	s.batch, s.batchUsed = s.batch[:0], 0
	s.packed = append(s.packed, bytes.NewReader(bytes.Clone(packed.Bytes())))
	if s.packedRoom -= packed.Len(); s.packedRoom >= 0 {
		return nil
	}
	for i, batch := range s.packed {
		if inMemory, ok := batch.(*bytes.Reader); ok {
			if s.packed[i], err = s.spill(func(w io.Writer) error { _, err := inMemory.WriteTo(w); return err }); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *sorter) pack(w io.Writer, each func(visit func(item) error) error) error {
	if s.packer == nil {
		s.packer, _ = flate.NewWriter(nil, flate.BestSpeed) // Only a bad level fails.
	}
	buffered := bufio.NewWriter(w)
	s.packer.Reset(buffered)
	encoder := gob.NewEncoder(s.packer)
	return cmp.Or(each(func(it item) error { return encoder.Encode(it) }), s.packer.Close(), buffered.Flush())
}

// spill appends to the temporary file, and returns a reader of what was written.
func (s *sorter) spill(write func(io.Writer) error) (_ io.Reader, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("this much input needs a temporary file; set TMPDIR to a folder with room for a third of its size: %w", err)
		}
	}()
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "gpugraft-audit-"); err != nil {
			return nil, err
		}
		// With no name it goes with the process, however that ends.
		if err := os.Remove(s.file.Name()); err != nil {
			return nil, err
		}
	}
	start, startErr := s.file.Seek(0, io.SeekCurrent)
	writeErr := write(s.file)
	end, endErr := s.file.Seek(0, io.SeekCurrent)
	return io.NewSectionReader(s.file, start, end-start), cmp.Or(startErr, writeErr, endErr)
}

func (s *sorter) close() {
	if s.file != nil {
		_ = s.file.Close()
	}
}

// drain visits all items in order. It can be called once.
func (s *sorter) drain(visit func(item) error) error {
	if err := s.packBatch(); err != nil {
		return err
	}
	for s.file != nil && len(s.packed) > mergeWidth {
		n := min(mergeWidth, len(s.packed)-mergeWidth+1)
		merged, err := s.spill(func(w io.Writer) error {
			return s.pack(w, func(visit func(item) error) error { return merge(s.packed[:n], visit) })
		})
		if err != nil {
			return err
		}
		s.packed = append(s.packed[n:], merged)
	}
	s.batch, s.packer = nil, nil
	return merge(s.packed, visit)
}

func merge(batches []io.Reader, visit func(item) error) error {
	var open cursors
	for _, packed := range batches {
		c := &cursor{decoder: gob.NewDecoder(flate.NewReader(packed))}
		if more, err := c.next(); err != nil {
			return err
		} else if more {
			heap.Push(&open, c)
		}
	}
	for len(open) > 0 {
		if err := visit(open[0].item); err != nil {
			return err
		}
		switch more, err := open[0].next(); {
		case err != nil:
			return err
		case more:
			heap.Fix(&open, 0)
		default:
			heap.Pop(&open)
		}
	}
	return nil
}

// cursor is a position in a packed batch.
type cursor struct {
	decoder *gob.Decoder
	item    item
}

func (c *cursor) next() (bool, error) {
	c.item = item{} // gob would keep the fields that the next item lacks, and reuse Data.
	err := c.decoder.Decode(&c.item)
	if errors.Is(err, io.EOF) {
		return false, nil
	}
	return err == nil, err
}

// cursors implements heap.Interface.
type cursors []*cursor

func (c cursors) Len() int           { return len(c) }
func (c cursors) Less(i, j int) bool { return c[i].item.compare(c[j].item) < 0 }
func (c cursors) Swap(i, j int)      { c[i], c[j] = c[j], c[i] }
func (c *cursors) Push(x any)        { *c = append(*c, x.(*cursor)) }
func (c *cursors) Pop() any          { *c = slices.Delete(*c, len(*c)-1, len(*c)); return nil }
