// Package auditquery answers questions from audit logs: which records match,
// who held a GPU, for how many hours, and which records are missing.
//
// Input comes in any order and may overlap: rotated files, collected standard
// output, many nodes. So every question begins with an external sort by time,
// which brings duplicates together and keeps memory flat.
//
// The trap is that a log can only show what it was told. An answer says where
// it rests on a start or a stop that is not there, and warns of missing records.
package auditquery
