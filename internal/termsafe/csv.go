package termsafe

import (
	"encoding/csv"
	"io"
	"strings"
)

// WriteCSV writes cells that are Clean, and that a spreadsheet does not take for formulas.
func WriteCSV(out io.Writer, rows [][]string) error {
	for _, cells := range rows {
		for i, cell := range cells {
			if cells[i] = Clean(cell); strings.IndexAny(strings.TrimSpace(cells[i]), "=+-@") == 0 {
				cells[i] = "'" + cells[i]
			}
		}
	}
	return csv.NewWriter(out).WriteAll(rows)
}
