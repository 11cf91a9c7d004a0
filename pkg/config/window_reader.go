package config

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

func (s setting) readWindows() Windows {
	const example = `- {days: [Mon, Tue], from: "09:00", to: "16:00"}`
	var windows Windows
	for _, entry := range s.items("this is not a list of windows", "start each window with a dash, as in `"+example+"`") {
		w := Window{To: day}
		switch read := entry.readWhole(fields{
			"days":     func(s setting) { w.Days = s.readDays() },
			"from":     timeOfDay(&w.From),
			"to":       timeOfDay(&w.To),
			"timeZone": timeZone(&w.TimeZone),
		}); {
		case !read:
		case entry.has("from") != entry.has("to"):
			entry.refuse("a window needs both from and to, or neither", "add the other one; midnight is 00:00 or 24:00")
		case !entry.has("from") && !entry.has("days"):
			entry.refuse("this window does not say when it is open", "write it as `"+example+"`")
		case w.From == day:
			entry.child("from", nil).refuse("a window cannot open at 24:00", "write 00:00, and name the next day")
		case w.From == w.To:
			entry.refuse("the window closes when it opens", "for whole days, remove from and to")
		}
		windows = append(windows, w)
	}
	return windows
}

// readDays takes names such as Mon or Monday, and ranges such as Mon-Fri.
func (s setting) readDays() []time.Weekday {
	const form = "write a list such as [Mon, Tue] or [Mon-Fri]"
	var days []time.Weekday
	for _, item := range s.items("this is not a list of days", form) {
		from, to, isRange := strings.Cut(item.text(), "-")
		if !isRange {
			to = from
		}
		first, firstKnown := weekday(from)
		last, lastKnown := weekday(to)
		if !firstKnown || !lastKnown {
			item.refuse(fmt.Sprintf("unknown day %q", item.text()), form)
			continue
		}
		for d := first; d != last; d = (d + 1) % 7 {
			days = append(days, d)
		}
		days = append(days, last)
	}
	if string(s.raw) == "[]" {
		s.refuse("with no days, the window never opens", "name some, or remove the field for every day")
	}
	slices.Sort(days)
	return slices.Compact(days)
}

func weekday(name string) (time.Weekday, bool) {
	name = strings.TrimSpace(name)
	for d := time.Sunday; d <= time.Saturday; d++ {
		if strings.EqualFold(name, d.String()) || strings.EqualFold(name, d.String()[:3]) {
			return d, true
		}
	}
	return 0, false
}

func timeOfDay(into *time.Duration) func(setting) {
	return func(s setting) {
		switch t, err := time.Parse("15:04", s.text()); {
		case s.text() == "24:00":
			*into = day
		case err != nil:
			s.refuse(fmt.Sprintf("invalid time of day %q", s.text()), `write it on the 24-hour clock and in quotes, such as "09:00" or "16:30"`)
		default:
			*into = sinceMidnight(t)
		}
	}
}

func timeZone(into *TimeZone) func(setting) {
	return func(s setting) {
		if s.text() == "" || into.UnmarshalText([]byte(s.text())) != nil {
			s.refuse(fmt.Sprintf("unknown time zone %q", s.text()), "write its name in the IANA database, such as Europe/Paris, America/New_York or UTC")
		}
	}
}
