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
// memory at first, and then in a temporary file.
type sorter struct {
	batchRoom, packedRoom int

	batch     []item
	batchUsed int
	packer    *flate.Writer
	packed    []io.Reader
	file      *os.File
	fileSize  int64
}

func newSorter() *sorter { return &sorter{batchRoom: batchSize, packedRoom: packedSize} }

// add keeps the item's Data.
func (s *sorter) add(it item) error {
	s.batch = append(s.batch, it)
	if s.batchUsed += itemSize + len(it.Data); s.batchUsed < s.batchRoom {
		return nil
	}
	return s.pack()
}

func (s *sorter) pack() error {
	slices.SortFunc(s.batch, item.compare)
	var packed bytes.Buffer
	if s.packer == nil {
		s.packer, _ = flate.NewWriter(nil, flate.BestSpeed) // Only a bad level fails.
	}
	s.packer.Reset(&packed)
	encoder := gob.NewEncoder(s.packer)
	for _, it := range s.batch {
		if err := encoder.Encode(it); err != nil {
			return err
		}
	}
	if err := s.packer.Close(); err != nil {
		return err
	}
	clear(s.batch)
	s.batch, s.batchUsed = s.batch[:0], 0
	if s.packedRoom -= packed.Len(); s.packedRoom >= 0 {
		s.packed = append(s.packed, bytes.NewReader(bytes.Clone(packed.Bytes())))
	} else if err := s.spill(packed.Bytes()); err != nil {
		return fmt.Errorf("this much input needs a temporary file; set TMPDIR to a folder with room for a tenth of its size: %w", err)
	}
	return nil
}

func (s *sorter) spill(packed []byte) (err error) {
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "gpugraft-audit-"); err != nil {
			return err
		}
		// With no name it goes with the process, however that ends.
		if err := os.Remove(s.file.Name()); err != nil {
			return err
		}
	}
	n, err := s.file.Write(packed)
	s.packed = append(s.packed, io.NewSectionReader(s.file, s.fileSize, int64(n)))
	s.fileSize += int64(n)
	return err
}

func (s *sorter) close() {
	if s.file != nil {
		_ = s.file.Close()
	}
}

// drain visits all items in order. It can be called once.
func (s *sorter) drain(visit func(item) error) error {
	if err := s.pack(); err != nil {
		return err
	}
	var open cursors
	for _, packed := range s.packed {
		c := &cursor{decoder: gob.NewDecoder(flate.NewReader(bufio.NewReader(packed)))}
		if more, err := c.next(); err != nil {
			return err
		} else if more {
			heap.Push(&open, c)
		}
	}
	s.batch, s.packer, s.packed = nil, nil, nil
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
