package config

import (
	"fmt"
	"slices"
	"time"
	_ "time/tzdata" // the image has no time zone files
)

// Windows are the times in which pods may be replaced. With none, that is any time.
type Windows []Window

// Window is one entry of rollout.windows. It goes by the clock on the wall, so it
// is shorter or longer on a day on which that clock is changed.
type Window struct {
	// Days are those on which the window opens. With none, it opens every day.
	Days []time.Weekday `json:"days,omitempty"`
	// From and To are times since midnight. If To is the earlier one, it is on the next day.
	From     time.Duration `json:"from"`
	To       time.Duration `json:"to"`
	TimeZone TimeZone      `json:"timeZone,omitzero"`
}

const day = 24 * time.Hour

// TimeZone is a zone of the IANA database. The zero value is UTC.
type TimeZone struct{ location *time.Location }

// Location is never nil.
func (z TimeZone) Location() *time.Location {
	if z.location == nil {
		return time.UTC
	}
	return z.location
}

// MarshalText is part of [encoding.TextMarshaler].
func (z TimeZone) MarshalText() ([]byte, error) { return []byte(z.Location().String()), nil }

// UnmarshalText is part of [encoding.TextUnmarshaler].
func (z *TimeZone) UnmarshalText(text []byte) (err error) {
	// Each replica, and each user's laptop, may have another local zone.
	if name := string(text); name == "Local" || name == "localtime" {
		return fmt.Errorf("unknown time zone %s", name)
	}
	z.location, err = time.LoadLocation(string(text))
	return err
}

// Open reports whether pods may be replaced at a time.
func (ws Windows) Open(t time.Time) bool {
	return len(ws) == 0 || slices.ContainsFunc(ws, func(w Window) bool { return w.open(t) })
}

// NextChange is the first time after t at which [Windows.Open] gives the other answer, or zero if it never does.
func (ws Windows) NextChange(t time.Time) time.Time {
	// A weekly window can fall into the hour that a change of the clock leaves out.
	const horizon = 15 * day
	open := ws.Open(t)
	for at := t; len(ws) > 0 && at.Sub(t) < horizon; {
		next := at.Add(day)
		for _, w := range ws {
			if edge := w.nextEdge(at); edge.Before(next) {
				next = edge
			}
		}
		if at = next; ws.Open(at) != open {
			return at
		}
	}
	return time.Time{}
}

func (w Window) open(t time.Time) bool {
	local := t.In(w.TimeZone.Location())
	opensOn := func(d time.Weekday) bool { return len(w.Days) == 0 || slices.Contains(w.Days, d) }
	clock, today, yesterday := sinceMidnight(local), local.Weekday(), (local.Weekday()+6)%7
	if w.From < w.To {
		return opensOn(today) && w.From <= clock && clock < w.To
	}
	return opensOn(today) && w.From <= clock || opensOn(yesterday) && clock < w.To
}

// nextEdge is the next time at which the window may open or close: at From, at To, or when the clock is changed.
func (w Window) nextEdge(t time.Time) time.Time {
	local := t.In(w.TimeZone.Location())
	until := func(clock time.Duration) time.Duration { return day - (sinceMidnight(local)-clock+day)%day }
	edge := t.Add(min(until(w.From), until(w.To)))
	if _, changed := local.ZoneBounds(); changed.After(t) && changed.Before(edge) {
		return changed
	}
	return edge
}

func sinceMidnight(t time.Time) time.Duration {
	hour, minute, second := t.Clock()
	return time.Duration(hour)*time.Hour + time.Duration(minute)*time.Minute + time.Duration(second)*time.Second + time.Duration(t.Nanosecond())
}
