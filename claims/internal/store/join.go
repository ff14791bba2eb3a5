package store

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Join returns the use behind each of a container's assignments, and their claims' records by UID.
// It fills the devices' identities into the assignments. prepared is called once for each claim.
func Join(assignments []device.Assignment, prepared func(claimUID string) (Claim, error)) (uses []device.Use, records map[string]Claim, err error) {
	records = map[string]Claim{}
	for i := range assignments {
		assignment := &assignments[i]
		record, ok := records[assignment.ClaimUID]
		if !ok {
			if record, err = prepared(assignment.ClaimUID); err != nil {
				return nil, nil, fmt.Errorf("the claim %s is not prepared: %w", assignment.Claim, err)
			}
			records[assignment.ClaimUID] = record
		}
		index := slices.IndexFunc(record.Devices, func(d Device) bool { return d.Name == assignment.Device && d.Request == assignment.Request })
		if index < 0 {
			return nil, nil, fmt.Errorf("the claim %s was prepared without %s", assignment.Claim, assignment.Device)
		}
		use := record.Devices[index].Use
		assignment.UUID, assignment.ParentUUID, assignment.Profile = use.UUID, use.Partition.ParentUUID, use.Partition.ProfileName()
		assignment.Model, assignment.Fraction = record.Devices[index].Model, record.Devices[index].Fraction
		assignment.Power, assignment.Channel = use.Power, use.Channel
		uses = append(uses, use)
	}
	return uses, records, nil
}

// StillPrepared returns an error if one of the records that Join returned no longer stands.
func (s *Store) StillPrepared(records map[string]Claim) error {
	for uid, was := range records {
		if now, err := s.Claims.Get(uid); err != nil || !s.StandsFor(now, was.Allocation) {
			return errors.Join(fmt.Errorf("the claim %s was unprepared while the container was being created", was.Name), err)
		}
	}
	return nil
}
